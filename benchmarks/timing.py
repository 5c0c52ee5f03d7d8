"""Times methods in turns, between hosts on an emulated link. Needs root.

Each host runs this module as a plain script, with one core and no allocator settings.
"""

import json
import math
import pickle
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import NamedTemporaryFile, TemporaryDirectory
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from benchmarks.training import Options, Training
from benchmarks.workloads.base import Workload
from gsbp_ray.transport.lone_transport import LoneTransport
from harness.hosts import Host, bytes_on_the_link, run_on, shape_own_link, switched_hosts, two_hosts
from harness.sites import LiveHub

ALONE = "no exchange"
_SCHEDULED_STEPS, _SEED = 800, 0


class Link(NamedTuple):
    rate: str
    burst_kb: int  # of the token bucket
    round_trip_s: float = 0  # between two hosts only


LINKS = {
    "1 Gbit/s": Link("1gbit", 128),
    "100 Mbit/s": Link("100mbit", 32),
    "100 Mbit/s, 50 ms": Link("100mbit", 32, 0.05),
    "100 Mbit/s, 150 ms": Link("100mbit", 32, 0.15),
}


class Turns(NamedTuple):
    """Each method takes its opening steps, and then all take one stretch after another."""

    opening_steps: int
    stretches: int
    stretch_s: float
    least_steps: int = 1  # in a stretch
    rehearsal_steps: int = 0  # of a run beforehand, so that no opening has kernels to compile


class Stretch(NamedTuple):
    """The figures are for one step."""

    steps: int
    ms: float  # on the slowest host
    bytes: int  # that the first host's interface sent


def time_methods(
    workload: Callable[[], Workload],
    methods: dict[str, Options],
    link: str,
    turns: Turns,
    replicas: int = 2,
) -> dict[str, Any]:
    """By method, its `opening`, its `stretches`, and any `decisions` of its exchange."""
    network = two_hosts(LINKS[link].round_trip_s) if replicas == 2 else switched_hosts(replicas)
    with network as hosts:
        return _time_on(hosts, workload, methods, LINKS[link], turns)


def time_sites(workload: Callable[[], Workload], link: str, turns: Turns) -> dict[str, Any]:
    """As `time_methods`, for two sites whose hub is on a third host, and for no exchange."""
    with switched_hosts(3) as (first, *hosts), TemporaryDirectory() as home:
        with first.entered():
            shape_own_link(*LINKS[link][:2])
        with LiveHub(home, first, listen=f"{first.address}:0", min=len(hosts)) as hub:
            as_site = {"method": "gsbp", "join": hub.code, "group": LoneTransport()}
            methods = {ALONE: {"method": "none"}, "gsbp": as_site}
            return _time_on(hosts, workload, methods, LINKS[link], turns)


def _time_on(hosts: Sequence[Host], *order: Any) -> dict[str, Any]:
    with NamedTemporaryFile() as file:
        Path(file.name).write_bytes(pickle.dumps(order))
        output = run_on(hosts, 1, "-m", "benchmarks.timing", file.name)
    return json.loads(output.splitlines()[-1])


def _stretch(training: Training, steps: int, untimed: int = 0) -> Stretch:
    dist.barrier()
    training.advance(untimed)
    counted, started = bytes_on_the_link(), time.perf_counter()
    training.advance(steps)
    seconds = torch.tensor(time.perf_counter() - started)
    sent = (bytes_on_the_link() - counted) // 2
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return Stretch(steps, round(1000 * float(seconds) / steps, 2), sent // steps)


def _take_turns(
    workload: Workload, methods: dict[str, Options], link: Link, turns: Turns
) -> dict[str, Any]:
    def start(options: Options) -> Training:
        return Training(workload, options, _SCHEDULED_STEPS, _SEED)

    for options in methods.values() if turns.rehearsal_steps else ():
        _stretch(rehearsal := start(options), turns.rehearsal_steps)
        rehearsal.drain()
    trainings = {name: start(options) for name, options in methods.items()}
    shape_own_link(link.rate, link.burst_kb)
    timed = {name: [_stretch(each, turns.opening_steps)] for name, each in trainings.items()}
    for _ in range(turns.stretches):
        for name, training in trainings.items():
            steps = max(1000 * turns.stretch_s / timed[name][-1].ms, turns.least_steps)
            # The exchanges that the first steps land had the others' turns to arrive in.
            period, delay = training.period_and_delay()
            timed[name].append(_stretch(training, period * math.ceil(steps / period), delay))
    results = {}
    for name, training in trainings.items():
        training.drain()
        opening, *stretches = timed[name]
        decisions = training.exchange and training.exchange.decisions()
        results[name] = {"opening": opening, "stretches": stretches, "decisions": decisions}
        results[name]["data_differ"] = training.has_found_that_data_differ()
    return results


if __name__ == "__main__":
    dist.init_process_group("gloo")
    make_workload, *order = pickle.loads(Path(sys.argv[1]).read_bytes())
    print(json.dumps(_take_turns(make_workload(), *order)))
    dist.barrier()
    dist.destroy_process_group()
