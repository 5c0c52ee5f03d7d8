"""Quality where each site has classes of its own, beside a cluster and dense training."""

import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

from benchmarks.quality.paired import with_interval
from benchmarks.saved import Results, Rows
from benchmarks.training import Training
from benchmarks.workloads.classes import Clouds
from harness.ranks import run_ranks
from harness.sites import LiveHub

STEPS, SEEDS, BATCH = 1000, (1, 2, 3), 32
# Two cores cannot be four machines. So the fastest site's step sleeps out the rest of this.
PADDED_STEP_S = 0.015
SPEEDS = {"1, 1": (1, 1), "1, 1/4": (1, 0.25), "1, 1, 1, 1": (1,) * 4}
SPEEDS["1, 1, 1/2, 1/4"] = 1, 1, 0.5, 0.25
RATES = {"SGD": 0.05, "AdamW": 0.002}


def train(
    code: str | None,
    place: int,
    speeds: Sequence[float],
    name: str,
    seed: int,
    is_dense: bool = False,
) -> float:
    """Without a code, `place` is a rank of a cluster."""
    if is_dense:
        workload, options = Clouds(name, 0, 1, round(BATCH * sum(speeds))), {"method": "none"}
    else:
        workload = Clouds(name, place, len(speeds), BATCH)
        options = {"method": "gsbp", "join": code or ""}
    training = Training(workload, options | {"lr": RATES[name]}, STEPS, seed)
    training.complete(PADDED_STEP_S / speeds[place] if code else 0)
    return workload.evaluate(training.model, "test")["percent"]


def as_rank(rank: int, *arguments: Any, **keywords: Any) -> float:
    return train(None, rank, *arguments, **keywords)


def run(speeds: Sequence[float], name: str, seed: int, _: Path) -> Results:
    work = speeds, name, seed
    scores = {"dense": run_ranks(1, as_rank, *work, is_dense=True)[0]}
    if min(speeds) == 1:
        scores["cluster"] = run_ranks(len(speeds), as_rank, *work)[0]
    with tempfile.TemporaryDirectory() as home, LiveHub(home, min=len(speeds)) as hub:
        sites = [hub.site(train, place, *work) for place in range(len(speeds))]
        return scores | {"hub": [site.result() for site in sites][0]}  # noqa: RUF015


TRIALS = {
    f"{name}/{label}/{seed}": partial(run, speeds, name, seed)
    for seed in SEEDS
    for label, speeds in SPEEDS.items()
    for name in RATES
}


def table(results: Results) -> Rows:
    yield ["Optimizer", "The sites' speeds", "Dense, %", "Cluster, %", "Hub, %", "Hub less dense"]
    for name in RATES:
        for label in SPEEDS:
            rows = [results[f"{name}/{label}/{seed}"] for seed in SEEDS]
            means = (
                f"{mean(row[key] for row in rows):.1f}" if key in rows[0] else ""
                for key in ("dense", "cluster", "hub")
            )
            yield [name, label, *means, with_interval([row["hub"] - row["dense"] for row in rows])]
