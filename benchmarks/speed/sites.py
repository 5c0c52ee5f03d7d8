"""Sites behind a firewall, on links of 100 Mbit/s and 50 ms to their hub."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from benchmarks.transformer import Transformer
from benchmarks.workloads import corpus
from benchmarks.workloads.text import adamw
from gsbp_ray.compression.frontends.framework import FrameworkOptimizer
from gsbp_ray.spec.recipe import OptimizerSpec
from harness.hosts import Host, hub_and_site_hosts, shape_own_link
from harness.service import BIN, REPOSITORY, clean_environment, wait_until
from harness.sites import LiveHub, Process

PORT, RATE, BURST_KB, ROUND_TRIP_S = 7070, "100mbit", 32, 0.05
KILL_EVERY_S, RESTART_S = 30, 5
# Two cores cannot be four machines. So a step sleeps out the rest of this, as if on an accelerator.
PADDED_STEP_S = 0.08
SPEEDS, SEEDS, DENSE_RATES = (1, 1, 0.5, 0.25), (1, 2), (0.006, 0.012)
UNTIMED_STEPS, _HOUR_S = 40, 3600


class Work(NamedTuple):
    steps: int = 1500
    batch: int = 8
    width: int = 64
    layers: int = 2
    lr: float = 0.012
    step_s: float = 0


TIMED = {
    "3.3 M, padded": Work(120, batch=2, width=256, layers=4, lr=0.002, step_s=0.12),
    "0.1 M": Work(400, batch=32),
    "3.3 M": Work(120, width=256, layers=4, lr=0.002),
}
RUNS = {
    "unequal": [Work(step_s=PADDED_STEP_S / speed) for speed in SPEEDS],
    "sized": [Work(batch=round(8 * speed), step_s=PADDED_STEP_S) for speed in SPEEDS],
    "killed": [Work(step_s=PADDED_STEP_S)] * 4,
}


def train(code: str | None, folder: Path, work: Work, seed: int) -> dict[str, Any]:
    """Without a code there is no exchange."""
    torch.manual_seed(seed)
    text, held_out = corpus.read_bytes(folder)
    model = Transformer(work.layers, work.width, 4, corpus.BYTE_CONTEXT)
    optimizer: Any = adamw(model.parameters(), work.lr)
    if code:
        optimizer = FrameworkOptimizer(optimizer, model, ratio="auto", join=code)
        optimizer.hub.samples = work.batch  # as a job tells it
    # By the clock too, so that a site that is started again does not repeat its samples.
    order = torch.Generator().manual_seed(time.time_ns() if code else seed)
    schedule, ends = OptimizerSpec(lr=work.lr), []
    while len(ends) < work.steps and not (code and optimizer.finished):
        started = time.monotonic()
        optimizer.param_groups[0]["lr"] = schedule.rate_at(len(ends), work.steps)
        optimizer.zero_grad()
        model(corpus.draw_sequences(text, work.batch, order)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1, foreach=True)
        time.sleep(max(started + work.step_s - time.monotonic(), 0))
        optimizer.step()
        ends.append(time.monotonic())
    timed = ends[min(UNTIMED_STEPS, len(ends) // 2) :]
    result: dict[str, Any] = {"step_ms": 1000 * statistics.fmean(b - a for a, b in pairwise(timed))}
    if code:
        optimizer.finish()
        stats = optimizer.stats()
        result |= {"ratio": stats.compression_ratio, "plan": optimizer.decisions()[-1]}
        result |= {
            f"{n}_ms": 1000 * getattr(stats, f"{n}_seconds") / len(ends) for n in ("codec", "wait")
        }
    with torch.no_grad():
        for split, name in ("test", "loss"), ("validation", "validation_loss"):
            parts = held_out[split][: 64 if work in TIMED.values() else None].split(64)
            result[name] = float(sum(model(p) * len(p) for p in parts) / sum(map(len, parts)))
    return result | {"steps": len(ends)}


@contextmanager
def shaped_hosts(sites: int) -> Iterator[list[Host]]:
    with hub_and_site_hosts(sites, PORT, ROUND_TRIP_S) as hosts:
        for index, host in enumerate(hosts[1:]):
            with host.entered():
                shape_own_link(RATE, BURST_KB)
            with hosts[0].entered():
                shape_own_link(RATE, BURST_KB, f"site{index}")
        yield hosts


def through_hub(
    folder: Path, works: Sequence[Work], seed: int, kills: bool = False
) -> dict[str, Any]:
    """With `kills`, the last site is killed again and again."""
    with ExitStack() as stack:
        first, *hosts = stack.enter_context(shaped_hosts(len(works)))
        home = stack.enter_context(tempfile.TemporaryDirectory())
        hub = stack.enter_context(
            LiveHub(home, first, listen=f"{first.address}:{PORT}", min=len(works))
        )
        starts = [
            partial(hub.site, train, folder, w, seed, host=h)
            for w, h in zip(works, hosts, strict=True)
        ]
        sites, killed = [start() for start in starts], 0
        while kills and _goes_on_for(hub, KILL_EVERY_S - RESTART_S * bool(killed), works[0]):
            sites[-1].kill()
            time.sleep(RESTART_S)
            sites[-1], killed = starts[-1](), killed + 1
        results = [site.result(_HOUR_S) for site in sites]
        hub.process.result()
        shares = [site.share for site in hub.folder.read_status().sites]
        return {"sites": results, "killed": killed, "shares": sorted(shares, reverse=True)}


def _goes_on_for(hub: LiveHub, seconds: float, work: Work) -> bool:
    time.sleep(seconds)
    return (work.steps - hub.folder.read_status().step) * work.step_s > 2 * RESTART_S


def without_exchange(folder: Path, works: Sequence[Work], seed: int) -> list[dict[str, Any]]:
    processes = [Process(train, None, folder, work, seed) for work in works]
    return [process.result(_HOUR_S) for process in processes]


def time_step(work: Work, folder: Path) -> dict[str, Any]:
    """Each three times, in turns."""
    alone, joined = [], []
    for _ in range(3):
        alone += without_exchange(folder, [work] * 2, 1)
        joined += through_hub(folder, [work] * 2, 1)["sites"]
    return {"alone": alone, "sites": joined}


def compare_with_dense(kind: str, seed: int, folder: Path) -> dict[str, Any]:
    works = RUNS[kind]
    brief = [work._replace(steps=round(8 / work.step_s)) for work in works]
    result = {"alone": without_exchange(folder, brief, seed)}
    result |= through_hub(folder, works, seed, kills=kind == "killed")
    # The hub's shares count all incarnations of a site.
    steps = max(site["steps"] for site in result["sites"])
    batch = round(works[0].batch / result["shares"][0] * steps / works[0].steps)
    dense = [Work(batch=batch, lr=lr) for lr in DENSE_RATES]
    best = min(without_exchange(folder, dense, seed), key=lambda each: each["validation_loss"])
    return result | {"dense": best | {"batch": batch}}


def time_first_step(_: Path) -> dict[str, Any]:
    """With the commands of the walk-through."""
    with shaped_hosts(2) as (first, *hosts), tempfile.TemporaryDirectory() as home:
        started, listen = time.monotonic(), f"{first.address}:{PORT}"
        command = first.command(str(BIN / "gsbp"), "hub", "--listen", listen, "--home", home)
        hub = subprocess.Popen(command, env=clean_environment(), stdout=subprocess.PIPE, text=True)
        environment = clean_environment(GSBP_JOIN=hub.stdout.readline(), OMP_NUM_THREADS="1")
        script = sys.executable, str(REPOSITORY / "examples/with_sites.py")
        processes = [hub, *(subprocess.Popen(h.command(*script), env=environment) for h in hosts)]
        try:
            wait_until(Path(home, "rounds.jsonl").exists)
            seconds = time.monotonic() - started
            assert [process.wait(300) for process in processes] == [0] * 3
        finally:
            for process in processes:
                process.kill()
    return {"seconds": seconds}


TRIALS = {
    "first step": time_first_step,
    **{f"step/{name}": partial(time_step, work) for name, work in TIMED.items()},
    **{f"{k}/{seed}": partial(compare_with_dense, k, seed) for seed in SEEDS for k in RUNS},
}
