"""Which plan each step has: as given, as replayed, or as `auto` decides."""

import math
from typing import TYPE_CHECKING

from gsbp_ray.compression.rounds.auto import (
    Load,
    Measurement,
    candidates,
    choose,
    first_plan,
    reachable_loads,
)
from gsbp_ray.spec.decisions import Decision, RoundPlan

if TYPE_CHECKING:
    from gsbp_ray.compression.gsbp.budget import Budget

# A review comes with the first round after so many steps.
FIRST_GAP, SECOND_GAP, GAP = 10, 15, 50
UNMEASURED = "The step and the link have not been measured yet."


class Planner:
    """A run's decisions, which count its steps from 1. The exchange measures, and this chooses."""

    def __init__(
        self,
        known: list[Decision] | None,
        budget: "Budget | None" = None,
        every: int | None = None,
        delay: int | None = None,
    ) -> None:
        """Without `known` decisions it makes them, and keeps to any `every` and `delay`."""
        self.decisions: list[Decision] = known or []
        self.loads: dict[RoundPlan, Load] = {}  # of the plans that it may choose
        self.review_at = math.inf
        if known is None:
            assert budget
            ratios = budget.lowest_ratio, budget.highest_ratio(every or 1)
            plans = candidates(every, delay)
            self.loads = reachable_loads(plans, budget.load_of, budget.dense_bytes, *ratios)
            self.continue_from([], 0)
        for plan in self.plans() if budget else ():
            budget.load_of(plan)  # type: ignore[union-attr]  # refuse now what a later step would

    def decision_at(self, step: int) -> Decision:
        return next(entry for entry in reversed(self.decisions) if entry["step"] <= step)

    def plan_at(self, step: int) -> RoundPlan:
        return RoundPlan.of(self.decision_at(step))

    def plans(self) -> list[RoundPlan]:
        """All that a step may have."""
        return list(self.loads) or [RoundPlan.of(entry) for entry in self.decisions]

    def continue_from(self, decisions: list[Decision], steps: int) -> None:
        """Take over the decisions of a run that has come so far. It may not reach their ratios."""
        if not self.loads:
            return
        self.decisions = [entry.copy() for entry in decisions]
        if not decisions or RoundPlan.of(decisions[-1]) not in self.loads:
            step = steps + 1 if decisions else 1
            self.decisions = [entry for entry in self.decisions if entry["step"] < step]
            self.decisions.append(first_plan(self.loads).from_step(step, UNMEASURED))
        self.review_at, self.gap = steps + FIRST_GAP, SECOND_GAP

    def review(self, step: int, measured: Measurement, least_gap: float = 0) -> Decision | None:
        """A decision for the steps after this one, where there is something new to say."""
        in_use = self.plan_at(step + 1)
        chosen, reason = choose(measured, self.loads, in_use)
        self.review_at, self.gap = step + math.ceil(max(self.gap, least_gap)), GAP
        if chosen == in_use and len(self.decisions) > 1:
            return None
        self.decisions.append(chosen.from_step(step + 1, reason))
        return self.decisions[-1]
