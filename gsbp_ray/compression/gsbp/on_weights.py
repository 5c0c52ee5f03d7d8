"""GSBP, our variant: local steps, with a synchronous exchange of the blocks that were drawn."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor

from gsbp_ray.collective.links import Links
from gsbp_ray.compression.checks.agreement import digest
from gsbp_ray.compression.checks.status import STATUS, Status, headers_of
from gsbp_ray.compression.checks.weight_edits import warn_of_edit
from gsbp_ray.compression.gsbp.codec import Codec
from gsbp_ray.compression.gsbp.update_rule import UpdateRule
from gsbp_ray.compression.method import Setup, WeightMethod
from gsbp_ray.compression.model.parameters import to_host
from gsbp_ray.compression.round import Layout, Round
from gsbp_ray.compression.state.resizing import fold_in_unsent
from gsbp_ray.spec.decisions import RoundPlan
from gsbp_ray.spec.methods import GsbpOptions

Weights = Sequence[Tensor]


class Gsbp(WeightMethod):
    """The residual is the distance from the global weights to the local ones."""

    has_opening_round = True

    def __init__(
        self, setup: Setup, options: GsbpOptions, links: Links, lowest_ratio: float
    ) -> None:
        super().__init__(setup)
        self._control = links.control
        self.rule = UpdateRule.choose(setup.replicas, setup.optimizer, options, lowest_ratio)
        self.lowest_ratio, self.residual_gain = self.rule.lowest_ratio, self.rule.residual_gain
        self.codec = Codec(setup, options, self.rule, self.timings)
        self.state |= self.codec.state
        self._loaded: Tensor | None = None  # what the script has loaded since the last round

    def around_optimizer_step(self) -> AbstractContextManager[None]:
        assert self.setup.optimizer is not None
        return self.codec.rule.local_step(self.setup.optimizer)

    def note_load(self, weights: Weights) -> None:
        if self.rule.outer_momentum:
            self._loaded = torch.cat(list(weights))
        else:
            super().note_load(weights)

    def configure(self, plan: RoundPlan) -> None:
        self.codec.configure(plan)

    def blocks_in(self, plan: RoundPlan) -> int:
        return self.codec.blocks_in(plan, plan.every)

    def layout(self, plan: RoundPlan, step: int, span: int) -> Layout:
        return self.codec.layout(plan, step, span)

    def encode(self, round_: Round, weights: Weights, rate: float) -> None:
        status = Status.STEPPING if self._loaded is None else Status.LOADED
        self.codec.encode(round_, self.shared, weights, rate, status)
        round_.notes["loaded"], self._loaded = self._loaded, None

    def reduce(self, round_: Round, rows: Tensor) -> Tensor:
        return self.codec.reduce(round_, rows)

    def apply(self, round_: Round, weights: Weights, later: Sequence[Round]) -> None:
        if round_.notes["loaded"] is not None and self._all_loaded_the_same(round_):
            # The jump is no update, and the outer momentum would carry it several times as far.
            self.state["global_weights"].copy_(round_.notes["loaded"])
            self.codec.outer.velocity.zero_()
            for other in round_, *later:
                other.notes["obsolete"] = True  # its residuals are from the former global weights
        if round_.notes.get("obsolete"):
            self.codec.learn(round_)
        else:
            self.codec.apply(round_, self.shared, weights)

    @contextmanager
    def undone(self) -> Iterator[None]:
        loaded, drawn_before = self._loaded, self.codec.drawn_before.clone()
        try:
            with super().undone():
                yield
        finally:
            self._loaded, self.codec.drawn_before = loaded, drawn_before

    def notes(self) -> dict[str, Any]:
        loaded = None if self._loaded is None else to_host(self._loaded)
        rule = self.rule
        return {"stride": rule.stride, "outer_momentum": rule.outer_momentum, "loaded": loaded}

    def load_notes(self, saved: dict[str, Any], weights: Weights) -> bool:
        loaded = saved["notes"]["loaded"]
        self._loaded = None if loaded is None else loaded.to(self.setup.device, copy=True)
        if saved["notes"]["outer_momentum"] == self.rule.outer_momentum or not self.steps:
            return True
        # This rule must carry the global weights as far as the saved one would have.
        fold_in_unsent(weights, saved)
        for local, shared in zip(weights, self.shared, strict=True):
            local.lerp_(shared, 1 - 1 / self.residual_gain)
        self.codec.outer.velocity.zero_()
        self.codec.posterior.age.clamp_(min=0)
        return False

    def _all_loaded_the_same(self, round_: Round) -> bool:
        statuses = headers_of(round_.wait().received)[:, STATUS].tolist()
        # Only where all have loaded do all come here, to take part in the gather.
        if set(statuses) == {Status.LOADED}:
            digests = self._control.gather_json(digest([round_.notes["loaded"]]))
            if len(set(digests)) == 1:
                return True
        warn_of_edit(self.residual_gain)
        return False
