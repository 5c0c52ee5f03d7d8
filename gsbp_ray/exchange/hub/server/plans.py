"""Which plan a hub gives each round, and what it measures for `auto`."""

import statistics
from collections import deque
from collections.abc import Sequence
from typing import Any

from gsbp_ray.compression.gsbp.budget import Budget
from gsbp_ray.compression.gsbp.update_rule import UpdateRule
from gsbp_ray.compression.rounds.auto import Measurement, transfer_seconds
from gsbp_ray.compression.rounds.planner import Planner
from gsbp_ray.exchange.hub.protocol.messages import Plan, RunDescription
from gsbp_ray.exchange.hub.state import block_count_of, plan_of, sizes_of
from gsbp_ray.spec.decisions import Decision

# What an answer takes beside its records, and the share that further pieces add to those.
_HEAD_BYTES, _BYTES_PER_GROUP, _PIECE_SHARE = 164, 9, 1.001
_MEASURED_ROUNDS = 9


class RoundPlans:
    """The planner of a hub's run, with the times of its last rounds."""

    def __init__(self, run: RunDescription, decisions: Sequence[Any] = (), step: int = 0) -> None:
        """It refuses now a plan that a later round could not keep to."""
        values, head_bytes = sum(sizes_of(run)), _HEAD_BYTES + _BYTES_PER_GROUP * run.groups
        rule, self._blocks = UpdateRule(**run.rule), block_count_of(run)
        self._budget = Budget(
            values,
            self._blocks,
            rule.bits_at,
            rule.lowest_ratio,
            4 * values,
            head_bytes,
            1,
            _PIECE_SHARE,
            "a hub",
        )
        known: Any = run.decisions
        self._planner = Planner(known, self._budget, run.every, run.delay)
        self._planner.continue_from(list(decisions), step)
        self._measured: deque[tuple[float, ...]] = deque(maxlen=_MEASURED_ROUNDS)

    @property
    def decisions(self) -> list[Decision]:
        return self._planner.decisions

    def to_open(self, still_open: Sequence[Plan], step: int) -> list[Plan]:
        """The next rounds, once the run has come to `step`."""
        plan = self._planner.plan_at(step + 1)
        blocks = self._budget.load_of(plan).blocks
        # A block in flight is not drawn again.
        room = (self._blocks - sum(each.blocks for each in still_open)) // blocks
        return [Plan(*plan, blocks)] * min(plan.in_flight - len(still_open), room)

    def measure(
        self, plan: Plan, pace_s: float, codec_s: float, ping_s: float, trip_s: float
    ) -> None:
        """Of one round, and of its worst link."""
        if pace_s and (transfer := transfer_seconds(trip_s, ping_s)):
            per_byte = transfer / self._budget.load_of(plan_of(plan)).bytes
            self._measured.append((pace_s, codec_s, ping_s, per_byte))

    def review(self, step: int) -> Decision | None:
        """A new decision, if one is made at this step."""
        if step < self._planner.review_at or len(self._measured) < 2:
            return None
        pace_s, codec_s, ping_s, per_byte = map(
            statistics.median_low, zip(*self._measured, strict=True)
        )
        per_block = codec_s / 2 / self._budget.load_of(self._planner.plan_at(step + 1)).blocks
        measured = Measurement(pace_s, 0, codec_s / 2, per_block, ping_s / 2, per_byte, trips=2)
        if decision := self._planner.review(step, measured):
            self._measured.clear()
        return decision
