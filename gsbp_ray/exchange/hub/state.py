"""What the hub and all sites hold alike, by applying the same entries in the same order."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gsbp_ray.compression.gsbp.kernels import kernels_for, wire
from gsbp_ray.compression.gsbp.kernels.blocks import Blocks, Momentum
from gsbp_ray.compression.gsbp.kernels.posterior import IN_FLIGHT, Posterior, log_rate, step_salt
from gsbp_ray.compression.gsbp.update_rule import UpdateRule
from gsbp_ray.compression.replica.checksums import checksummer
from gsbp_ray.compression.sync.weights import RATE_FLOOR
from gsbp_ray.exchange.hub.protocol.messages import Entry, Plan, Progress, RunSetup, Snapshot
from gsbp_ray.spec.decisions import RoundPlan
from gsbp_ray.spec.methods import GsbpOptions

Tensors = dict[str, Tensor]

_WEIGHTS, _BUFFER = "weights/", "buffer/"
# Blocks start out overdue, so each is drawn once before any is judged by its energy.
_NEVER_DRAWN = 2**24


def sizes_of(setup: RunSetup) -> list[int]:
    return [math.prod(layout["shape"]) for layout in setup.layouts]


def most_bytes(setup: RunSetup, buffer_bytes: int = 2**28) -> int:
    """Of a message's body. A snapshot takes a little over 8 for each value of whole blocks."""
    return 9 * sum(size + wire.BLOCK for size in sizes_of(setup)) + buffer_bytes


def rule_of(setup: RunSetup, plan: Plan, progress: Progress) -> UpdateRule:
    rule = UpdateRule(**setup.rule).at(RoundPlan(plan.ratio, plan.every, plan.delay))
    return rule if progress.amplifies else rule.without_gain()


def name_weights(weights: Mapping[int, Tensor], buffers: Mapping[str, Tensor] = {}) -> Tensors:
    """As a message's body has them: flat tensors by their place, and buffers by their name."""
    named = {f"{_WEIGHTS}{index}": tensor for index, tensor in weights.items()}
    return named | {_BUFFER + name: tensor for name, tensor in buffers.items()}


def weights_in(tensors: Tensors) -> dict[int, Tensor]:
    return {int(name): tensor for name, tensor in _under(_WEIGHTS, tensors).items()}


def buffers_in(tensors: Tensors) -> Tensors:
    return _under(_BUFFER, tensors)


def _under(prefix: str, tensors: Tensors) -> Tensors:
    return {name[len(prefix) :]: t for name, t in tensors.items() if name.startswith(prefix)}


def records_in(body: bytes, blocks: int) -> Tensor:
    """Shaped as the kernels take one owner's."""
    return torch.frombuffer(bytearray(body), dtype=torch.uint8).view(1, blocks, -1)


class OpenRound(NamedTuple):
    plan: Plan
    drawn: Tensor
    ages: Tensor

    @property
    def checksum(self) -> int:
        return int(self.drawn.square().sum()) % 32749


class Draws:
    """Which blocks each round has. Rounds count from 1, and close in order."""

    def __init__(self, setup: RunSetup, device: torch.device) -> None:
        self._setup, self._kernels, self._device = setup, kernels_for(device), device
        self._posterior = Posterior(Blocks(sizes_of(setup), device).count, device)
        self._posterior.age.fill_(_NEVER_DRAWN)
        self._configured: Plan | None = None
        self.closed = 0
        self.open: dict[int, OpenRound] = {}

    def close_oldest(self, records: Tensor, progress: Progress) -> OpenRound:
        self.closed += 1
        closed, posterior = self.open.pop(self.closed), self._posterior
        posterior.age.index_copy_(0, closed.drawn, closed.ages.clamp(max=self.closed))
        self._configure(closed.plan)
        # Ages count rounds, and noise grows with the root of the steps in each.
        rate = log_rate(
            max(*progress.rates, RATE_FLOOR * progress.peak_rate) * closed.plan.every**0.5
        )
        scales = records[..., :1].to(self._device).contiguous()
        self._kernels.learn(
            posterior, closed.drawn, scales, scales.new_tensor(rate, dtype=torch.int)
        )
        return closed

    def open_next(self, plans: Sequence[Plan]) -> None:
        for plan in plans:
            number, age = self.closed + len(self.open) + 1, self._posterior.age
            self._configure(plan)
            salt = step_salt(self._setup.seed, number)
            drawn = self._kernels.draw(self._posterior, plan.blocks, salt)
            self.open[number] = OpenRound(plan, drawn, age[drawn])
            age.index_fill_(0, drawn, IN_FLIGHT)

    def tensors(self) -> Tensors:
        tensors = {"energy": self._posterior.energy, "age": self._posterior.age}
        for number, each in self.open.items():
            tensors |= {f"drawn/{number}": each.drawn, f"ages/{number}": each.ages}
        return tensors

    def load(self, snapshot: Snapshot, tensors: Tensors) -> None:
        self._posterior.energy.copy_(tensors["energy"])
        self._posterior.age.copy_(tensors["age"])
        self.closed, self.open = snapshot.closed, {}
        for number, plan in enumerate(snapshot.open, start=self.closed + 1):
            drawn = tensors[f"drawn/{number}"].to(self._device, torch.int64)
            # The kernels follow these without a check of their own.
            if drawn.shape != (plan.blocks,) or not 0 <= drawn.min() <= drawn.max() < self.blocks:
                raise ValueError(f"round {number} has blocks that this model lacks")
            self.open[number] = OpenRound(plan, drawn, tensors[f"ages/{number}"].to(self._device))

    @property
    def blocks(self) -> int:
        return len(self._posterior.age)

    def _configure(self, plan: Plan) -> None:
        if not 0 < plan.blocks <= self.blocks:
            raise ValueError(f"a round of {plan.blocks} blocks does not fit this model")
        if plan != self._configured:
            least_age = -(-self._setup.rule["least_age"] // plan.every)
            self._posterior.configure(plan.blocks, GsbpOptions(**self._setup.options), least_age)
            self._configured = plan


class GlobalWeights:
    """x, and the outer momentum that moves it."""

    def __init__(self, setup: RunSetup, device: torch.device) -> None:
        self._setup, self._kernels, sizes = setup, kernels_for(device), sizes_of(setup)
        self.blocks = Blocks(sizes, device)
        self.tensors = torch.zeros(sum(sizes), dtype=torch.float32, device=device).split(sizes)
        self._has_momentum = bool(setup.rule["outer_momentum"])
        self._outer = Momentum.at_rest(self.blocks.count * self._has_momentum, device)
        self.checksums = checksummer(self.tensors)

    def checksum(self) -> int:
        return int(self.checksums().sum())

    def land(
        self, entry: Entry, plan: Plan, drawn: Tensor, records: Tensor, sent: Tensor | None
    ) -> None:
        """Apply a round to x, and to the local weights that `blocks` is bound to.

        `sent` is what those gave to it, if anything.
        """
        rule, records = rule_of(self._setup, plan, entry.progress), records.to(drawn.device)
        if records.shape != (1, len(drawn), wire.record_size(rule.bits)):
            raise ValueError(f"entry {entry.number} does not fit its round")
        sent = torch.zeros_like(records) if sent is None else sent.to(drawn.device)
        self._kernels.apply(self.blocks, drawn, sent, records[None], self._outer, rule)

    def replace(self, weights: Mapping[int, Tensor]) -> None:
        """These tensors start again, at rest."""
        for index, tensor in weights.items():
            self.tensors[index].copy_(tensor)
        for each in self._outer if self._has_momentum else ():
            parts = each.split(self.blocks.counts)
            for index in weights:
                parts[index].zero_()

    def momentum(self) -> Tensors:
        """Nothing while it is at rest."""
        return self._outer._asdict() if self._outer.velocity.any() else {}

    def load(self, tensors: Tensors) -> None:
        """A snapshot's."""
        self.replace(weights_in(tensors))
        for name, tensor in self._outer._asdict().items():
            tensor.copy_(tensors[name]) if name in tensors else tensor.zero_()
