"""Which plan a hub gives each round: as asked for, as replayed, or as `auto` decides."""

import math
import statistics
from collections import deque
from collections.abc import Sequence
from typing import Any

from gsbp_ray.compression.gsbp.kernels import wire
from gsbp_ray.compression.gsbp.update_rule import UpdateRule
from gsbp_ray.compression.rounds.auto import (
    Load,
    Measurement,
    candidates,
    choose,
    first_plan,
    reachable_loads,
    transfer_seconds,
)
from gsbp_ray.compression.rounds.schedule import FIRST_GAP, GAP, SECOND_GAP, UNMEASURED, Schedule
from gsbp_ray.errors import SetupError
from gsbp_ray.exchange.hub.protocol.messages import Plan, RunSetup
from gsbp_ray.exchange.hub.state import sizes_of
from gsbp_ray.spec.decisions import Decision, RoundPlan

# What an answer takes beside its records, and the share that further pieces add to those.
_HEAD_BYTES, _BYTES_PER_GROUP, _PIECE_SHARE = 160, 9, 1.001
_MEASURED_ROUNDS = 9


class Planner:
    def __init__(self, setup: RunSetup, decisions: Sequence[Any] = ()) -> None:
        """It refuses now a plan that a later round could not keep to."""
        sizes = sizes_of(setup)
        self._rule, self._dense_bytes = UpdateRule(**setup.rule), 4 * sum(sizes)
        self._blocks = sum(-(-size // wire.BLOCK) for size in sizes)
        self._head_bytes = _HEAD_BYTES + _BYTES_PER_GROUP * setup.groups
        self._loads: dict[RoundPlan, Load] = {}
        if setup.decisions is None:
            ratios = self._rule.lowest_ratio, self._highest_ratio(setup.every or 1)
            plans = candidates(setup.every, setup.delay)
            self._loads = reachable_loads(plans, self._load_of, self._dense_bytes, *ratios)
        known: Any = (
            setup.decisions or decisions or [first_plan(self._loads).from_step(1, UNMEASURED)]
        )
        self._schedule = Schedule(list(known))
        for plan in self._schedule.plans():
            self._load_of(plan)
        self._review_at, self._gap = self.decisions[-1]["step"] + FIRST_GAP, SECOND_GAP
        self._measured: deque[tuple[float, ...]] = deque(maxlen=_MEASURED_ROUNDS)

    @property
    def decisions(self) -> list[Decision]:
        return self._schedule.decisions

    def to_open(self, still_open: Sequence[Plan], step: int) -> list[Plan]:
        """The next rounds, once the run has come to `step`."""
        plan = self._schedule.plan_at(step + 1)
        blocks = self._load_of(plan).blocks
        # A block in flight is not drawn again.
        room = (self._blocks - sum(each.blocks for each in still_open)) // blocks
        return [Plan(*plan, blocks)] * min(plan.in_flight - len(still_open), room)

    def measure(
        self, plan: Plan, pace_s: float, codec_s: float, ping_s: float, trip_s: float
    ) -> None:
        """Of one round, and of its worst link."""
        load = self._load_of(RoundPlan(plan.ratio, plan.every, plan.delay))
        transfer = transfer_seconds(trip_s, ping_s)
        if pace_s and transfer:
            self._measured.append((pace_s, codec_s, ping_s, transfer / load.bytes))

    def review(self, step: int) -> Decision | None:
        """A new decision, if one is made at this step."""
        if not self._loads or step < self._review_at or len(self._measured) < 2:
            return None
        pace_s, codec_s, ping_s, per_byte = map(
            statistics.median_low, zip(*self._measured, strict=True)
        )
        in_use = self._schedule.plan_at(step + 1)
        per_block = codec_s / 2 / self._load_of(in_use).blocks
        measured = Measurement(pace_s, 0, codec_s / 2, per_block, ping_s / 2, per_byte, trips=2)
        chosen, reason = choose(measured, self._loads, in_use)
        self._review_at, self._gap = step + self._gap, GAP
        if chosen == in_use and len(self.decisions) > 1:
            return None
        self._measured.clear()
        return chosen.from_step(step + 1, reason)

    def _highest_ratio(self, every: int) -> float:
        least = self._head_bytes + _PIECE_SHARE * wire.record_size(2)
        return math.floor(10 * every * self._dense_bytes / least) / 10

    def _load_of(self, plan: RoundPlan) -> Load:
        if plan.ratio > (reachable := self._highest_ratio(plan.every)):
            raise SetupError(
                f"gsbp cannot reach a ratio of {plan.ratio:g} through a hub with "
                f"{self._dense_bytes // 4:,} parameters: the most it can reach is {reachable:g}. "
                "Lower the ratio, or raise `every`."
            )
        if not (most := self._blocks // plan.in_flight):
            raise SetupError(f"this model is too small for {plan.in_flight} exchanges in flight")
        record = wire.record_size(self._rule.at(plan).bits)
        budget = plan.every * self._dense_bytes / plan.ratio - self._head_bytes
        blocks = min(int(budget / _PIECE_SHARE / record), most)
        return Load(blocks, self._head_bytes + blocks * record, blocks * record)
