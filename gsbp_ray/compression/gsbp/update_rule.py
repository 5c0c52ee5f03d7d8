"""How a replica steps, and how an exchange moves the weights. See docs/algorithm.md."""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gsbp_ray.compression.replica.optimizer_chain import members_of
from gsbp_ray.spec.decisions import RoundPlan
from gsbp_ray.spec.methods import DEFAULT_RATIO, GsbpOptions
from gsbp_ray.spec.wire_sizes import FEW_REPLICAS, LOW_RATIO

MANY_REPLICAS = 16
SHORTEST_STRIDE, LARGEST_OVERSHOOT = 0.5, 1.4
LEAST_MOMENTUM_TO_SHARE = 0.8

# A saved state has these, since they say how far its residual and its momentum will move it.
SAVED_GAINS = "stride", "outer_momentum", "direct_gain", "momentum_gain"

LONGEST_BETA2 = 0.999
MUON_MOMENTUM = 0.8  # in a local step; with as little as Adam keeps, Muon learns less
_LEAST_MOMENTUM = 0.01  # at 0, SGD would leave its buffer stale
_NOT_PROPORTIONAL_TO_RATE = (torch.optim.Adafactor, torch.optim.LBFGS, torch.optim.Rprop)
# Keys of a group that looks like a known one, but whose step is scaled by the layer (LAMB and
# LARS), which has a further momentum (Moonlight's Muon), or whose rate is estimated from the path
# of its own weights (Prodigy and D-Adaptation).
_OF_OTHER_STEPS = "trust_coeff", "trust_coefficient", "trust_clip", "max_grad_norm", "adamw_betas"
_OF_OWN_RATES = "d", "d0", "train_mode"
_SAYS_DECOUPLED = "decoupled_weight_decay", "decoupled_decay", "weight_decouple"

Group = dict[str, Any]


@dataclass(frozen=True)
class UpdateRule:
    """The constants of a local step and of a landing. The defaults are plain error feedback."""

    stride: float = 1.0  # the share of its own step that a replica takes at once
    overshoot: float = 1.0  # how many times over an exchange delivers a residual
    outer_momentum: float = 0.0
    bits: int = 2  # for each value on the wire
    # These count only with an outer momentum.
    lowest_ratio: float = 1.0  # at which the rule is stable
    # A landing moves by so many times its update, and so many times the momentum that it keeps.
    # With both at 1 that is Nesterov's step, and else a quasi-hyperbolic one.
    direct_gain: float = 1.0
    momentum_gain: float = 1.0
    # With a period or a delay, a high direct gain oscillates. So much of the overshoot stays then.
    damping: float = 1.0
    least_age: int = 1  # the steps from one draw of a block to its next
    # A block restarts when twice its update would reverse so many more values of its momentum
    # than it would not. Its landings are then plain averages, `cooldown` times.
    restart_margin: int = 24
    cooldown: int = 0
    overshoots_when_late: bool = False  # by itself, so that a delay takes the overshoot's place
    sgd_rate: float = 1.0  # the share of the user's rate; the inner momentum makes up for it
    adam_beta1: float = 0.5
    build_up_steps: int = 10  # until the exchange moves in full; Adam's rate makes up for that
    adam_gain: float = 1.0  # makes up for Adam dividing by one replica's noise, not the mean's
    gain_steps: int = 1  # over which that gain doubles, since the first gradients agree

    @property
    def shared_gain(self) -> float:
        """The global weights make up for the short strides."""
        return self.overshoot / self.stride

    @property
    def momentum_share(self) -> float:
        """Of the outer momentum, in a landing's move."""
        return self.momentum_gain * self.outer_momentum

    @property
    def velocity_gain(self) -> float:
        """How far the global weights move in the end, for each unit of the outer momentum."""
        return self.momentum_share * self.outer_momentum / (1 - self.outer_momentum)

    @property
    def residual_gain(self) -> float:
        """How far the global weights move in the end, for each unit of the mean residual."""
        return (self.direct_gain + self.momentum_share + self.velocity_gain) / self.stride

    @classmethod
    def choose(
        cls,
        replicas: int,
        optimizer: Optimizer | None,
        options: GsbpOptions,
        lowest_ratio: float = DEFAULT_RATIO,
    ) -> "UpdateRule":
        """`lowest_ratio` is the lowest that the run is bound to use."""
        if not options.restraint:
            return cls()
        if options.shared_momentum and (kind := _kind_of_momentum(optimizer)):
            for_adam = _ADAM_ON_FEW if replicas <= FEW_REPLICAS else _ADAM_ON_MANY
            rule = _SGD if kind == "sgd" else for_adam
            if lowest_ratio >= rule.lowest_ratio:
                return rule
        strength = min(max(replicas - FEW_REPLICAS, 0) / (MANY_REPLICAS - FEW_REPLICAS), 1)
        stride = 1 + strength * (SHORTEST_STRIDE - 1) if follows_its_rate(optimizer) else 1.0
        return cls(stride, 1 + strength * (LARGEST_OVERSHOOT - 1))

    def at(self, plan: RoundPlan) -> "UpdateRule":
        """The rule under one plan. Its gains stay, so a run can change between them."""
        if self.overshoots_when_late and plan.delay:
            return dataclasses.replace(self, overshoot=1.0)
        share = self.damping if plan.every > 1 or plan.delay else 1.0
        if not self.outer_momentum or (plan.ratio >= LOW_RATIO and share == 1):
            return self
        if plan.ratio >= LOW_RATIO:
            return dataclasses.replace(self, overshoot=share * self.overshoot)
        # A delay acts as more momentum, the more so the more often a block is drawn.
        beta1 = 0.2 if plan.delay else self.adam_beta1
        # The larger level of the two-bit code overshoots by itself; with more, residuals can grow.
        return dataclasses.replace(self, adam_beta1=beta1, bits=2, overshoot=share)

    def bits_at(self, plan: RoundPlan) -> int:
        return self.at(plan).bits

    def without_gain(self) -> "UpdateRule":
        """Replicas step as the user asked, and an exchange moves no further. The wire stays."""
        return dataclasses.replace(
            self, stride=1.0, outer_momentum=0.0, direct_gain=1.0, cooldown=0
        )

    def has_layout_of(self, other: "UpdateRule") -> bool:
        """Whether the two need the same tensors and records, whatever their gains are."""
        ours, theirs = (
            (bool(r.outer_momentum), r.bits, r.least_age, r.restart_margin, r.cooldown)
            for r in (self, other)
        )
        return ours == theirs

    @contextmanager
    def local_step(self, optimizer: Optimizer, steps: int, replicas: int = 1) -> Iterator[None]:
        """Inside, the optimizer has a replica's settings after `steps`; outside, the user's own."""
        groups = optimizer.param_groups
        settings = [self._local_settings(optimizer, group, steps) for group in groups]
        for group, own in zip(groups, settings, strict=True) if replicas > 2 else ():
            if _momentum_of(group) == "normalized" and "betas" in group:
                beta1, beta2 = own.get("betas", group["betas"])
                own["betas"] = beta1, _longer_beta2(beta2, replicas)
        with overridden(groups, settings):
            yield

    def step_sizes(self, optimizer: Optimizer) -> dict[Tensor, tuple[float, bool]]:
        """For each parameter: how far a steady gradient moves it in a local step, in units of the
        highest learning rate; and whether the optimizer divides by that gradient's size."""
        highest = max(float(group["lr"]) for group in optimizer.param_groups)
        sizes: dict[Tensor, tuple[float, bool]] = {}
        settled = max(self.build_up_steps, self.gain_steps)
        for group in optimizer.param_groups:
            local = group | self._local_settings(optimizer, group, settled)
            damping = max(1 - local.get("momentum", 0), 0.01)
            size = highest and float(local["lr"]) / highest / damping
            sizes |= dict.fromkeys(group["params"], (size, "eps" in group or "betas" in group))
        return sizes

    def _local_settings(self, optimizer: Optimizer, group: Group, steps: int) -> Group:
        if not self.outer_momentum:
            return {"lr": self.stride * group["lr"]} if self.stride < 1 else {}
        share = 1 / self.residual_gain  # the exchange makes up the rest of each step
        if "betas" not in group and not _is_muon(group):
            # Rate / (1 - momentum) is the user's in all. A higher rate could make the local steps
            # diverge, so it falls further if a scheduler leaves too little momentum to hand over.
            kept = (1 - group["momentum"]) / share
            momentum = max(1 - self.sgd_rate * kept, _LEAST_MOMENTUM)
            return {"lr": group["lr"] * (1 - momentum) / kept, "momentum": momentum}
        missing = max(1 - steps / self.build_up_steps, 0)
        gain = self.adam_gain * (1 + min((steps + 1) / self.gain_steps, 1)) / 2
        factor = missing + (1 - missing) * share * gain
        settings = {"lr": factor * group["lr"]}
        if "betas" in group:
            beta1, beta2 = group["betas"]
            settings["betas"] = beta1 * min(self.adam_beta1 / max(float(beta1), 1e-9), 1), beta2
        if _is_muon(group):
            settings["momentum"] = min(group["momentum"], MUON_MOMENTUM)
        if "weight_decay" in group and _decays_apart_from_gradient(optimizer, group):
            # That decay has no noise to make up for.
            settings["weight_decay"] = group["weight_decay"] / gain
        return settings


_ADAM_ON_FEW = UpdateRule(outer_momentum=0.7, adam_gain=1.7)
# A block waits several steps for its turn, so most of its update lands at once. A long momentum
# carries the rest, and the local steps stay short, so that the replicas stay close.
_ADAM_ON_MANY = UpdateRule(
    outer_momentum=0.9,
    direct_gain=3.7,
    momentum_gain=1 / 3,
    damping=0.5,
    bits=1,
    overshoot=1.4,
    adam_beta1=0.3,
    build_up_steps=7,
    adam_gain=2.8,
    gain_steps=250,
)
# Unlike Adam's, SGD's steps grow with an oscillation. So it cannot bear the two-bit code, whose
# larger level overshoots, nor two momenta that both act on a block in every step.
_SGD = UpdateRule(
    outer_momentum=0.8,
    bits=1,
    overshoot=1.3,
    lowest_ratio=LOW_RATIO,
    least_age=2,
    cooldown=8,
    overshoots_when_late=True,
    sgd_rate=0.7,
)


@contextmanager
def overridden(groups: Sequence[Group], settings: Sequence[Group]) -> Iterator[None]:
    """Each parameter group has its entry of `settings`, until the exit."""
    before = [{key: group[key] for key in new} for group, new in zip(groups, settings, strict=True)]
    for group, new in zip(groups, settings, strict=True):
        group.update(new)
    try:
        yield
    finally:
        for group, old in zip(groups, before, strict=True):
            group.update(old)


def at_rates(optimizer: Optimizer, rates: Sequence[float]) -> AbstractContextManager[None]:
    """The optimizer's first groups have these learning rates, until the exit."""
    pairs = zip(optimizer.param_groups, rates, strict=False)
    given = [(group, rate) for group, rate in pairs if group.get("lr") is not None]
    return overridden([group for group, _ in given], [{"lr": rate} for _, rate in given])


def rates_of(optimizer: Optimizer, key: str = "lr") -> list[float]:
    return [float(group.get(key) or 0) for group in optimizer.param_groups]


def _longer_beta2(beta2: Any, replicas: int) -> Any:
    """With it, a replica's second moment covers as many samples as dense training's would.

    One that has forgotten a rare large gradient takes long steps along the small ones, so the
    replicas' mean step is biased. That is most of a language model's loss, in its embeddings.
    """
    longer = min(1 - (1 - float(beta2)) / replicas, LONGEST_BETA2)
    return beta2 + max(longer - float(beta2), 0)


def _kind_of_momentum(optimizer: Optimizer | None) -> str | None:
    """What momentum every group has to share: SGD's, or a normalized step's, as Adam's is."""
    if optimizer is None or not follows_its_rate(optimizer):
        return None
    kinds = {_momentum_of(group) for group in optimizer.param_groups}
    return kinds.pop() if len(kinds) == 1 else None


def _momentum_of(group: Group) -> str | None:
    """Whoever wrote the optimizer, its step must be its rate times an average of gradients."""
    if any(group.get(key) for key in _OF_OTHER_STEPS) or not group.keys().isdisjoint(_OF_OWN_RATES):
        return None
    if _is_muon(group):
        kind, momentum = "normalized", group["momentum"]
    elif len(group.get("betas") or ()) == 2 and "eps" in group:
        kind, momentum = "normalized", group["betas"][0]
    elif group.keys() >= {"momentum", "dampening"} and group.keys().isdisjoint(("betas", "eps")):
        kind, momentum = "sgd", 0 if group["dampening"] else group["momentum"]
    else:
        return None
    return kind if LEAST_MOMENTUM_TO_SHARE <= float(momentum) < 1 else None


def _is_muon(group: Group) -> bool:
    return "momentum" in group and ("ns_steps" in group or bool(group.get("use_muon")))


def _decays_apart_from_gradient(optimizer: Optimizer, group: Group) -> bool:
    is_adamw = any("adamw" in kind.__name__.lower() for kind in type(optimizer).__mro__)
    said = (group[key] for key in _SAYS_DECOUPLED if key in group)
    return next(said, is_adamw or _is_muon(group) or "use_muon" in group)


def follows_its_rate(optimizer: Optimizer | None) -> bool:
    if optimizer is None:
        return False
    if any(isinstance(member, _NOT_PROPORTIONAL_TO_RATE) for member in members_of(optimizer)):
        return False
    return all(group.get("lr") is not None for group in optimizer.param_groups)
