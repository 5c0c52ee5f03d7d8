"""Which plan each step has: as given, as replayed, or as `auto` decides."""

import math
import statistics
from typing import Any

import torch
from torch import Tensor

from gsbp_ray.compression.method import WeightMethod
from gsbp_ray.compression.rounds.auto import (
    Load,
    Measurement,
    candidates,
    choose,
    first_plan,
    reachable_loads,
    transfer_seconds,
)
from gsbp_ray.compression.rounds.timing import typical
from gsbp_ray.compression.settings import Settings
from gsbp_ray.spec.decisions import Decision, RoundPlan
from gsbp_ray.spec.methods import DEFAULT_RATIO
from gsbp_ray.spec.step_time import one_way_trips
from gsbp_ray.transport.base import RoundLink
from gsbp_ray.transport.channel import Channel
from gsbp_ray.transport.links import Links

# A review comes with the first round after so many steps, of which the last few are timed.
FIRST_GAP, SECOND_GAP, GAP, TIMED_STEPS = 10, 15, 50, 8
# Reviews are put off until their probes take no more than these shares of the time and the bytes.
TIME_SHARE, BYTES_SHARE = 0.005, 0.05
REPORT_BYTES = 4 * (TIMED_STEPS + 4)
UNMEASURED = "The step and the link have not been measured yet."
_PROBE_BYTES, _PROBES = 2**17, 3


class Schedule:
    """Decisions that are known beforehand. They count a run's steps from 1."""

    def __init__(self, decisions: list[Decision]) -> None:
        self.decisions = decisions

    def decision_at(self, step: int) -> Decision:
        return next(entry for entry in reversed(self.decisions) if entry["step"] <= step)

    def plan_at(self, step: int) -> RoundPlan:
        return RoundPlan.of(self.decision_at(step))

    def plans(self) -> list[RoundPlan]:
        """All that a step may have."""
        return [RoundPlan.of(entry) for entry in self.decisions]

    def continue_from(self, decisions: list[Decision], steps: int, earlier_steps: int) -> None:
        """Take over a saved run's decisions. These replicas have taken `steps` of it."""

    def begin_computing(self) -> None:
        """The exchange is done with a step."""

    def end_computing(self, step: int) -> None:
        """The optimizer is done with this step."""

    def wants_review(self, step: int) -> bool:
        """The same on all replicas."""
        return False

    def review(self, link: RoundLink, links: Links, step: int, earlier_steps: int) -> None:
        """Decide the plan from the next step on. Nothing else is on the link."""


class AutoSchedule(Schedule):
    """At a review, the replicas probe the link and swap their timings.

    All put the same numbers through the same function, so they change at the same step.
    """

    def __init__(self, method: WeightMethod, settings: Settings) -> None:
        self._method, self._timings = method, method.timings
        self._trips = one_way_trips(settings.method, method.setup.replicas)
        self._loads = _reachable_loads(method, candidates(settings.every, settings.delay))
        self._first = first_plan(self._loads)
        self._computing_since: Any = None
        self.continue_from([], 0, 0)

    def plans(self) -> list[RoundPlan]:
        return list(self._loads)

    def continue_from(self, decisions: list[Decision], steps: int, earlier_steps: int) -> None:
        """Other replicas may not reach the same ratios."""
        self.decisions = [entry.copy() for entry in decisions] or [
            self._first.from_step(1, UNMEASURED)
        ]
        if RoundPlan.of(self.decisions[-1]) not in self._loads:
            step = earlier_steps + steps + 1
            earlier = [decision for decision in self.decisions if decision["step"] < step]
            self.decisions = [*earlier, self._first.from_step(step, UNMEASURED)]
        self._review_at, self._gap = steps + FIRST_GAP, SECOND_GAP
        self._timings.active, self._computing_since = False, None
        self._timings.take()

    def begin_computing(self) -> None:
        self._computing_since = self._timings.mark() if self._timings.active else None

    def end_computing(self, step: int) -> None:
        if self._computing_since is not None:
            self._timings.add("compute", self._computing_since)
        self._timings.active = step >= self._review_at - TIMED_STEPS

    def wants_review(self, step: int) -> bool:
        return step >= self._review_at and self._timings.count("land") > 1

    def review(self, link: RoundLink, links: Links, step: int, earlier_steps: int) -> None:
        in_use, setup = self.plan_at(earlier_steps + step), self._method.setup
        own = self._own_costs(self._loads[in_use].blocks)
        longest = max(load.row_bytes for load in self._loads.values())
        usual = setup.dense_bytes / DEFAULT_RATIO
        row_bytes = min(longest, int(max(_PROBE_BYTES, usual)) // (setup.replicas - 1))
        probes, spent = [], 0.0
        for _ in range(_PROBES):  # once is enough where the link is slow beside any noise
            with links.exchange.waiting.running():
                reports = self._probe(link, links.control, row_bytes, own)
            probes.append(reports[:, :2].mean(0).tolist())
            per_round, per_block, compute, jitter = _of_slowest(reports[:, 2:])
            spent += (self._trips + 2) * probes[-1][0] + probes[-1][1]
            if spent > compute:
                break
        latency, full = map(min, zip(*probes, strict=True))
        probe_bytes = row_bytes * (setup.replicas - 1)
        per_byte = transfer_seconds(full, latency) / probe_bytes
        measured = Measurement(
            compute, jitter, per_round, per_block, latency, per_byte, self._trips
        )
        chosen, reason = choose(measured, self._loads, in_use)
        if chosen != in_use or len(self.decisions) == 1:
            self.decisions.append(chosen.from_step(earlier_steps + step + 1, reason))

        gaps = [self._gap, spent / compute / TIME_SHARE]
        if self._gap == GAP:
            gaps.append(len(probes) * probe_bytes / usual / BYTES_SHARE)
        self._review_at, self._gap = step + math.ceil(max(gaps)), GAP
        self._timings.active = False

    def _own_costs(self, blocks: int) -> list[float]:
        """The seconds for a round, for a block, and for each of the last steps."""
        timed = self._timings.take()
        times = {part: typical(seconds) for part, seconds in timed.items()}
        # A kernel with nothing to do shows what a launch costs, which no ratio would save.
        kernels = [seconds for part, seconds in times.items() if part.startswith("kernel")]
        for_blocks = sum(max(seconds - times["empty launch"], 0) for seconds in kernels)
        in_all = times["start"] + times["land"] + times.get("kernel to reduce", 0)
        per_round = max(in_all - times["empty launch"] - for_blocks, 0)
        return [per_round, for_blocks / blocks, *timed["compute"][-TIMED_STEPS:]]

    def _probe(self, link: RoundLink, channel: Channel, row_bytes: int, own: list[float]) -> Tensor:
        """A row for each replica: the seconds of an empty message and a full one, and its `own`."""

        def swap(row: Tensor) -> Tensor:
            channel.group_bytes += channel.world_size * (channel.world_size - 1) * len(row)
            return link.start(row[None], None, at_once=True)().received

        for size in 1, row_bytes:
            row = torch.zeros(size, dtype=torch.uint8, device=channel.device)
            with self._timings.of("probe"):
                swap(row)
        values = [*self._timings.take()["probe"], *own]
        report = torch.tensor(values, dtype=torch.float32, device=channel.device)
        return swap(report.view(torch.uint8)).cpu().contiguous().view(torch.float32).double()


def _of_slowest(costs: Tensor) -> tuple[float, float, float, float]:
    """The seconds for a round, a block and a step; and those lost when a step waits for all."""
    steps = costs[:, 2:]
    compute = max(map(statistics.median, steps.tolist()))
    jitter = max(statistics.median(steps.amax(0).tolist()) - compute, 0)
    per_round, per_block = costs[:, :2].amax(0).tolist()
    return per_round, per_block, compute, jitter


def _reachable_loads(method: WeightMethod, plans: list[RoundPlan]) -> dict[RoundPlan, Load]:
    def load_of(plan: RoundPlan) -> Load:
        layout = method.layout(plan, 1 + plan.every, plan.every)
        sent = layout.bytes_sent(method.setup.replicas)
        return Load(method.blocks_in(plan), sent, layout.row_bytes)

    ratios = method.lowest_ratio, method.highest_ratio
    return reachable_loads(plans, load_of, method.setup.dense_bytes, *ratios)
