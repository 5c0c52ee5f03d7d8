"""Chooses the ratio, the period and the delay that reach a given quality soonest."""

import math
from bisect import bisect_left
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from functools import cache
from itertools import product
from typing import NamedTuple

from gsbp_ray.errors import SetupError
from gsbp_ray.spec.decisions import MAX_DELAY, RoundPlan
from gsbp_ray.spec.methods import DEFAULT_RATIO
from gsbp_ray.spec.step_time import step_time

RATIOS = (30, 50, 70, 100, 140, 200, 300, 500, 700, 1000)
PERIODS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 64)
# The share of further steps that a run needs for the same quality. `benchmarks.quality`
# measures these, and docs/benchmarks.md gives the method.
RATIO_COST = {30: 0.0, 100: 0.05, 300: 0.33, 1000: 1.04}
PERIOD_COST = {1: 0.0, 3: 0.002, 6: 0.025, 20: 0.04}
DELAY_COST = {0: 0.0, 1: 0.02, 2: 0.11, 4: 0.24, 6: 0.6}
# The more often a block is drawn, the more its lateness hurts: with a delay of 2 or more, a lower
# ratio is no better than this.
LOWEST_LATE_RATIO = 100
# Those costs are of a tiny model in a short run, which is the worst case. So the time that a step
# loses beyond this share counts so many times over.
FREE_OVERHEAD, OVERHEAD_WEIGHT = 0.04, 3
# Noise in the timings must not make it change back and forth.
ADVANTAGE_IN_USE = 0.015
# Steps and exchanges both vary, so only this share of a step is sure to hide an exchange.
HIDDEN_SHARE = 0.9
FIRST_PERIOD = 3  # so that the steps before the first review seldom wait for the link
# Where a payload takes no longer than an empty message, it still says little about larger ones.
LEAST_TRANSFER_SHARE = 0.02


class Load(NamedTuple):
    """What a replica handles in a round, under some plan."""

    blocks: int
    bytes: int


class Measurement(NamedTuple):
    """In seconds."""

    compute: float  # a step without the exchange
    jitter: float  # what a step loses by waiting for whichever replica is late
    per_round: float
    per_block: float
    latency: float  # one way
    per_byte: float
    trips: int  # of a round

    def step_seconds(self, plan: RoundPlan, load: Load) -> float:
        busy = self.compute + (self.per_round + self.per_block * load.blocks) / plan.every
        transfer = self.per_byte * load.bytes / plan.every
        latency = self.trips * self.latency + self.jitter * math.sqrt(plan.every)
        margin = HIDDEN_SHARE if plan.delay else 1
        return step_time(busy, transfer / margin, latency / margin, plan.every, plan.delay)


def transfer_seconds(full_s: float, empty_s: float) -> float:
    """What a payload's bytes take, from the times of a full message and an empty one."""
    return max(full_s - empty_s, LEAST_TRANSFER_SHARE * full_s)


@cache
def steps_needed(plan: RoundPlan) -> float:
    """For a given quality, relative to the best plan."""
    costs = RATIO_COST, PERIOD_COST, DELAY_COST
    return 1 + sum(_interpolate(table, value) for table, value in zip(costs, plan, strict=True))


def candidates(every: int | None, delay: int | None) -> list[RoundPlan]:
    """With that period and that delay, or with any; the best quality first."""
    periods = PERIODS if every is None else [every]
    delays = range(MAX_DELAY + 1) if delay is None else [delay]
    plans = (RoundPlan(float(r), *rest) for r, *rest in product(RATIOS, periods, delays))
    return sorted(
        (p for p in plans if p.delay < 2 or p.ratio >= LOWEST_LATE_RATIO), key=steps_needed
    )


def reachable_loads(
    plans: list[RoundPlan],
    load_of: Callable[[RoundPlan], Load],
    dense_bytes: float,
    lowest_ratio: float,
    highest_ratio: float,
) -> dict[RoundPlan, Load]:
    """Of the plans that suit a model and an optimizer. If none does, the first one's error."""
    plans = [plan for plan in plans if plan.ratio >= lowest_ratio]
    if all(plan.ratio > highest_ratio for plan in plans):
        best = max(highest_ratio, lowest_ratio)
        plans = list(dict.fromkeys(plan._replace(ratio=best) for plan in plans))
    loads = {}
    for plan in plans:
        with suppress(SetupError):
            # A round that covers the whole model has no use for more bytes.
            reached = math.floor(plan.every * dense_bytes / load_of(plan).bytes)
            plan = plan._replace(ratio=float(reached)) if reached > 1.1 * plan.ratio else plan
            loads[plan] = load_of(plan)
    return loads or {plans[0]: load_of(plans[0])}


def first_plan(plans: Collection[RoundPlan]) -> RoundPlan:
    """For the steps before the first review."""
    return min(
        plans, key=lambda p: (p.delay, abs(p.ratio - DEFAULT_RATIO), abs(p.every - FIRST_PERIOD))
    )


def choose(
    measured: Measurement, loads: Mapping[RoundPlan, Load], in_use: RoundPlan | None = None
) -> tuple[RoundPlan, str]:
    """The best of `loads`, and the reason in words."""
    overheads = {
        plan: measured.step_seconds(plan, load) / measured.compute - 1
        for plan, load in loads.items()
    }

    def time_needed(plan: RoundPlan) -> float:
        excess = (OVERHEAD_WEIGHT - 1) * max(overheads[plan] - FREE_OVERHEAD, 0)
        advantage = ADVANTAGE_IN_USE if plan == in_use else 0
        return steps_needed(plan) * (1 + overheads[plan] + excess) * (1 - advantage)

    chosen = min(loads, key=time_needed)
    reason = (
        f"A step computes for {1000 * measured.compute:,.1f} ms; payloads travel at "
        f"{8e-6 / measured.per_byte:,.0f} Mbit/s, and take {1000 * measured.latency:,.1f} ms to "
        f"arrive. {chosen} adds {overheads[chosen]:.1%} to the step"
    )
    better = [plan for plan in loads if steps_needed(plan) < steps_needed(chosen)]
    if not better:
        return chosen, f"{reason}, and is the most accurate plan that is open to this optimizer."
    fastest = min(better, key=overheads.__getitem__)
    return chosen, (
        f"{reason}. Of the plans that would train a better model, the fastest is {fastest}, "
        f"which would add {overheads[fastest]:.1%}."
    )


def _interpolate(table: Mapping[int, float], at: float) -> float:
    """Along straight lines, the first and the last of which go on."""
    known = list(table)
    after = min(max(bisect_left(known, at), 1), len(known) - 1)
    low, high = known[after - 1 : after + 1]
    return table[low] + (table[high] - table[low]) * (at - low) / (high - low)
