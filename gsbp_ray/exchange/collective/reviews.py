"""What `auto` measures in a process group: the step, the codec and the link."""

import statistics
from typing import Any

import torch
from torch import Tensor

from gsbp_ray.compression.checks.status import HEADER_BYTES
from gsbp_ray.compression.method import WeightMethod
from gsbp_ray.compression.rounds.auto import Measurement, transfer_seconds
from gsbp_ray.compression.rounds.planner import GAP, Planner
from gsbp_ray.compression.rounds.timing import typical
from gsbp_ray.spec.methods import DEFAULT_RATIO
from gsbp_ray.spec.step_time import one_way_trips
from gsbp_ray.transport.base import RoundLink
from gsbp_ray.transport.links import Links

TIMED_STEPS = 8  # before each review
# Reviews are put off until their probes take no more than these shares of the time and the bytes.
TIME_SHARE, BYTES_SHARE = 0.005, 0.05
REPORT_BYTES = 4 * (TIMED_STEPS + 4)
_PROBE_BYTES, _PROBES = 2**17, 3


class Reviews:
    """At a review, the replicas probe the link and swap their timings.

    All give the planner the same numbers, so they change at the same step. Steps are the run's.
    """

    def __init__(
        self, planner: Planner, method: WeightMethod, links: Links, link: RoundLink, row_bytes: int
    ) -> None:
        self._planner, self._setup, self._timings = planner, method.setup, method.timings
        self._links, self._link, self._longest = links, link, row_bytes - HEADER_BYTES
        self._computing_since: Any = None

    def restart(self) -> None:
        self._timings.active, self._computing_since = False, None
        self._timings.take()

    def begin_computing(self) -> None:
        """The exchange is done with a step."""
        self._computing_since = self._timings.mark() if self._timings.active else None

    def end_computing(self, step: int) -> None:
        """The optimizer is done with this step."""
        if self._computing_since is not None:
            self._timings.add("compute", self._computing_since)
        self._timings.active = step >= self._planner.review_at - TIMED_STEPS

    def is_due(self, step: int) -> bool:
        """The same on all replicas."""
        return step >= self._planner.review_at and self._timings.count("land") > 1

    def hold(self, step: int) -> None:
        """Have the plan decided from the next step on. Nothing else is on the link."""
        planner, setup = self._planner, self._setup
        own = self._own_costs(planner.loads[planner.plan_at(step)].blocks)
        usual, trips = setup.dense_bytes / DEFAULT_RATIO, one_way_trips("gsbp", setup.replicas)
        row_bytes = min(self._longest, int(max(_PROBE_BYTES, usual)) // (setup.replicas - 1))
        probes, spent = [], 0.0
        for _ in range(_PROBES):  # once is enough where the link is slow beside any noise
            with self._links.exchange.waiting.running():
                reports = self._probe(row_bytes, own)
            probes.append(reports[:, :2].mean(0).tolist())
            per_round, per_block, compute, jitter = _of_slowest(reports[:, 2:])
            spent += (trips + 2) * probes[-1][0] + probes[-1][1]
            if spent > compute:
                break
        latency, full = map(min, zip(*probes, strict=True))
        probe_bytes = row_bytes * (setup.replicas - 1)
        per_byte = transfer_seconds(full, latency) / probe_bytes
        measured = Measurement(compute, jitter, per_round, per_block, latency, per_byte, trips)
        for_bytes = len(probes) * probe_bytes / usual / BYTES_SHARE if planner.gap == GAP else 0
        planner.review(step, measured, least_gap=max(spent / compute / TIME_SHARE, for_bytes))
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

    def _probe(self, row_bytes: int, own: list[float]) -> Tensor:
        """A row for each replica: the seconds of an empty message and a full one, and its `own`."""
        channel = self._links.control

        def swap(row: Tensor) -> Tensor:
            channel.group_bytes += channel.world_size * (channel.world_size - 1) * len(row)
            return self._link.start(row[None], None, at_once=True)().received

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
