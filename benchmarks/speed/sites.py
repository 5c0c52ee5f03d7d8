"""Sites behind a firewall, on links of 100 Mbit/s and 50 ms to their hub."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from torch import Tensor

from benchmarks.training import Training
from benchmarks.transformer import Transformer
from benchmarks.workloads import corpus
from benchmarks.workloads.text import MixedText
from harness.hosts import Host, hub_and_site_hosts, shape_own_link
from harness.service import BIN, REPOSITORY, clean_environment, wait_until
from harness.sites import LiveHub, Process

PORT, RATE, BURST_KB, ROUND_TRIP_S = 7070, "100mbit", 32, 0.05
# Two cores cannot be four machines. So a step sleeps out the rest of this, as if on an accelerator.
PADDED_STEP_S = 0.08
SPEEDS, SEEDS, DENSE_RATES = (1, 1, 0.5, 0.25), (1, 2), (0.006, 0.012)
UNTIMED_STEPS, HOUR_S = 40, 3600


class Work(NamedTuple):
    steps: int = 1500
    batch: int = 8
    width: int = 64
    layers: int = 2
    lr: float = 0.012
    step_s: float = 0
    # Halves of the texts that it reads: the even ones are documentation, and the odd ones problems.
    halves: tuple[int, ...] = ()


TIMED = {
    "3.3 M, padded": Work(120, batch=2, width=256, layers=4, lr=0.002, step_s=0.12),
    "0.1 M": Work(400, batch=32),
    "3.3 M": Work(120, width=256, layers=4, lr=0.002),
}
RUNS = {
    "unequal": [Work(step_s=PADDED_STEP_S / speed) for speed in SPEEDS],
    "sized": [Work(batch=round(8 * speed), step_s=PADDED_STEP_S) for speed in SPEEDS],
}


class SiteText(MixedText):
    """What a `Work` trains. A site's order follows the clock, so no restart repeats its samples."""

    def __init__(self, folder: Path, work: Work, is_site: bool) -> None:
        corpora = [corpus.read_bytes(folder)]
        corpora += [corpus.read_problems(folder)] if work.halves else []
        texts = [corpora[h % 2][0].chunk(2)[h // 2] for h in work.halves] or [corpora[0][0]]
        super().__init__(corpora, texts, work.batch)
        self._work, self._is_site = work, is_site

    def model(self) -> Transformer:
        return Transformer(self._work.layers, self._work.width, 4, self.context)

    def batches(self, seed: int) -> Iterator[Tensor]:
        return super().batches(time.time_ns() if self._is_site else seed)


def train(
    code: str | None, folder: Path, work: Work, seed: int, tally: Path | None = None
) -> dict[str, Any]:
    """Without a code there is no exchange. The file `tally` gains a byte in each step."""
    options = {"method": "gsbp", "ratio": "auto", "join": code} if code else {"method": "none"}
    workload, ends = SiteText(folder, work, bool(code)), []
    training = Training(workload, options | {"lr": work.lr}, work.steps, seed)
    if site := training.exchange:
        site.hub.samples = work.batch  # as a job tells it

    def after_step() -> None:
        ends.append(time.monotonic())
        if tally:
            with tally.open("ab") as file:
                file.write(b".")

    training.complete(work.step_s, after_step)
    timed = ends[min(UNTIMED_STEPS, len(ends) // 2) :]
    result: dict[str, Any] = {"step_ms": 1000 * statistics.fmean(b - a for a, b in pairwise(timed))}
    if site:
        stats = site.stats()
        result |= {"ratio": stats.compression_ratio, "plan": site.decisions()[-1]}
        result |= {
            f"{n}_ms": 1000 * getattr(stats, f"{n}_seconds") / len(ends) for n in ("codec", "wait")
        }
    most = 64 if work in TIMED.values() else None
    for split, name in ("test", "loss"), ("validation", "validation_loss"):
        result[name] = workload.evaluate(training.model, split, most)["loss"]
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


@contextmanager
def hub_with_hosts(sites: int) -> Iterator[tuple[LiveHub, list[Host]]]:
    with (
        shaped_hosts(sites) as (first, *hosts),
        tempfile.TemporaryDirectory() as home,
        LiveHub(home, first, listen=f"{first.address}:{PORT}", min=sites) as hub,
    ):
        yield hub, hosts


def through_hub(folder: Path, works: Sequence[Work], seed: int) -> dict[str, Any]:
    with hub_with_hosts(len(works)) as (hub, hosts):
        places = zip(works, hosts, strict=True)
        sites = [hub.site(train, folder, work, seed, host=host) for work, host in places]
        results = [site.result(HOUR_S) for site in sites]
        hub.process.result()
        shares = [site.share for site in hub.folder.read_status().sites]
        return {"sites": results, "shares": sorted(shares, reverse=True)}


def without_exchange(folder: Path, works: Sequence[Work], seed: int) -> list[dict[str, Any]]:
    processes = [Process(train, None, folder, work, seed) for work in works]
    return [process.result(HOUR_S) for process in processes]


def time_step(work: Work, folder: Path) -> dict[str, Any]:
    """Each three times, in turns."""
    alone, joined = [], []
    for _ in range(3):
        alone += without_exchange(folder, [work] * 2, 1)
        joined += through_hub(folder, [work] * 2, 1)["sites"]
    return {"alone": alone, "sites": joined}


def time_alone(folder: Path, works: Sequence[Work], seed: int) -> list[dict[str, Any]]:
    return without_exchange(folder, [w._replace(steps=round(8 / w.step_s)) for w in works], seed)


def best_dense(folder: Path, work: Work, seed: int) -> dict[str, Any]:
    """At the rate that is best on validation data, which the sites then keep."""
    runs = without_exchange(folder, [work._replace(lr=lr) for lr in DENSE_RATES], seed)
    rated = (
        run | {"lr": lr, "batch": work.batch} for run, lr in zip(runs, DENSE_RATES, strict=True)
    )
    return min(rated, key=lambda each: each["validation_loss"])


def on_as_many(
    samples: int, dense: dict[str, Any], folder: Path, work: Work, seed: int
) -> dict[str, Any]:
    """Dense training again, if the sites have taken other `samples` than expected."""
    if (batch := round(samples / work.steps)) == dense["batch"]:
        return dense
    [again] = without_exchange(folder, [work._replace(batch=batch, lr=dense["lr"])], seed)
    return dense | again | {"batch": batch}


def compare_with_dense(kind: str, seed: int, folder: Path) -> dict[str, Any]:
    dense = best_dense(folder, whole := Work(batch=round(8 * sum(SPEEDS))), seed)
    works = [work._replace(lr=dense["lr"]) for work in RUNS[kind]]
    result = {"alone": time_alone(folder, works, seed)} | through_hub(folder, works, seed)
    samples = sum(w.batch * site["steps"] for w, site in zip(works, result["sites"], strict=True))
    return result | {"dense": on_as_many(samples, dense, folder, whole, seed)}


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
