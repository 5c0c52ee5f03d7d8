"""What a whole run sends, and whether its cheap validations score as the exact mean would."""

import dataclasses
from functools import partial
from pathlib import Path

from benchmarks.saved import Results, Rows
from benchmarks.training import Training
from benchmarks.workloads.base import ScoredWorkload
from benchmarks.workloads.images import Images
from benchmarks.workloads.text import Text
from harness.ranks import run_ranks

STEPS, VALIDATIONS, _HOUR_S = 2000, 10, 3600
WORKLOADS = {"Small transformer": (Text, {"lr": 0.006, "momentum": 0.9}), "ResNet": (Images, {})}
REPLICAS = {"Small transformer": (2, 4, 8), "ResNet": (2,)}


def train(rank: int, workload: type[ScoredWorkload], settings: Results, folder: Path) -> Results:
    """The exact means that are only there to compare with do not count."""
    training = Training(workload(folder), {"method": "gsbp", **settings}, STEPS, seed=1)
    exchange, losses, compared_bytes = training.exchange, [], 0
    assert exchange
    for _ in range(VALIDATIONS):
        training.advance(STEPS // VALIDATIONS)
        shown = training.evaluate("validation", exact=False)["loss"]
        before = exchange.stats().other_bytes
        losses.append((shown, training.evaluate("validation")["loss"]))
        compared_bytes += exchange.stats().other_bytes - before
    exchange.finish()
    stats = exchange.stats()
    stats = dataclasses.replace(stats, other_bytes=stats.other_bytes - compared_bytes)
    return {"steps": stats.compression_ratio, "all": stats.overall_ratio, "losses": losses}


def run(name: str, replicas: int, folder: Path) -> Results:
    return run_ranks(replicas, train, *WORKLOADS[name], folder, deadline_s=_HOUR_S)[0]


TRIALS = {f"{name}/{n}": partial(run, name, n) for name in WORKLOADS for n in REPLICAS[name]}


def table(results: Results) -> Rows:
    headings = "Model", "Replicas", "The steps' ratio", "All bytes"
    yield [*headings, "Validation loss over the exact mean's, %"]
    for name in TRIALS:
        row = results[name]
        gaps = [100 * (shown / exact - 1) for shown, exact in row["losses"]]
        ratios = (f"{row[key]:.1f}x" for key in ("steps", "all"))
        yield [*name.split("/"), *ratios, f"{min(gaps):+.1f} to {max(gaps):+.1f}"]
