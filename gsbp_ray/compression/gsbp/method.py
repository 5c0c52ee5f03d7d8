"""GSBP, our variant: local steps, with a synchronous exchange of the blocks that were drawn."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from torch import Tensor

from gsbp_ray.compression.gsbp.budget import highest_ratio
from gsbp_ray.compression.gsbp.codec import Codec
from gsbp_ray.compression.gsbp.drift import Drift
from gsbp_ray.compression.gsbp.update_rule import UpdateRule, follows_its_rate
from gsbp_ray.compression.method import Setup, WeightMethod
from gsbp_ray.compression.rounds.round import Layout, Round
from gsbp_ray.compression.state.resizing import fold_in_unsent
from gsbp_ray.spec.decisions import RoundPlan
from gsbp_ray.spec.methods import GsbpOptions

Weights = Sequence[Tensor]


class Gsbp(WeightMethod):
    """The residual is the distance from the global weights to the local ones."""

    has_opening_round = True

    def __init__(self, setup: Setup, options: GsbpOptions, lowest_ratio: float) -> None:
        super().__init__(setup)
        lowest_ratio = min(lowest_ratio, highest_ratio(setup, bits=1))
        rule = UpdateRule.choose(setup.replicas, setup.optimizer, options, lowest_ratio)
        self.lowest_ratio, self.highest_ratio = rule.lowest_ratio, highest_ratio(setup, bits=2)
        self.codec = Codec(setup, options, rule, self.timings)
        corrects = options.restraint and follows_its_rate(setup.optimizer)
        self.drift = Drift(setup, self.codec) if corrects else None
        self.state |= self.codec.state
        self._own_share: float | Round = 1.0  # or the round that it is to be read from

    def around_optimizer_step(self) -> AbstractContextManager[None]:
        assert self.setup.optimizer is not None
        return self.codec.rule.local_step(self.setup.optimizer, self.steps)

    def configure(self, plan: RoundPlan) -> None:
        self.own_share()  # while the codec can still read that round
        self.codec.configure(plan, self.amplifies)

    def blocks_in(self, plan: RoundPlan) -> int:
        return self.codec.blocks_in(plan, plan.every)

    def layout(self, plan: RoundPlan, step: int, span: int) -> Layout:
        return self.codec.layout(plan, step, span)

    def encode(self, round_: Round, weights: Weights, rate: float) -> None:
        self.codec.encode(round_, self.shared, weights, rate)

    def reduce(self, round_: Round, rows: Tensor) -> Tensor:
        return self.codec.reduce(round_, rows)

    def apply(self, round_: Round, weights: Weights) -> None:
        self.codec.apply(round_, self.shared, weights)
        if round_.step > 1:
            self._own_share = round_
            if self.drift:
                self.drift.learn(round_)

    def own_share(self) -> float:
        if isinstance(self._own_share, Round):
            self._own_share = self.codec.own_share(self._own_share)
        return self._own_share

    def restart(self, weights: Weights, chosen: Sequence[int]) -> None:
        super().restart(weights, chosen)
        self.codec.drop_momentum(chosen)

    def forget_rounds(self) -> None:
        self.codec.forget_rounds()

    def notes(self) -> dict[str, Any]:
        rule = self.codec.rule
        drift = self.drift.state_dict() if self.drift else None
        return {"stride": rule.stride, "outer_momentum": rule.outer_momentum, "drift": drift}

    def load_notes(self, saved: dict[str, Any], weights: Weights) -> bool:
        rule, self._own_share = self.codec.rule, saved["own_share"]
        if self.drift and saved["notes"]["drift"]:
            self.drift.load_state_dict(saved["notes"]["drift"])
        if saved["notes"]["outer_momentum"] == rule.outer_momentum or not self.steps:
            return True
        # This rule must carry the global weights as far as the saved one would have.
        fold_in_unsent(weights, saved)
        for local, shared in zip(weights, self.shared, strict=True):
            local.lerp_(shared, 1 - 1 / rule.residual_gain)
        self.codec.outer.velocity.zero_()
        return False
