"""Quality where each site has classes of its own, beside a cluster and dense training."""

import math
import tempfile
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from torch import Tensor, nn

import gsbp_ray
from benchmarks.quality.paired import with_interval
from benchmarks.saved import Results, Rows
from harness.ranks import run_ranks
from harness.sites import LiveHub

STEPS, SEEDS, CLASSES, BATCH = 1000, (1, 2, 3), 12, 32
# Two cores cannot be four machines. So the fastest site's step sleeps out the rest of this.
PADDED_STEP_S = 0.015
SPEEDS = {"1, 1": (1, 1), "1, 1/4": (1, 0.25), "1, 1, 1, 1": (1,) * 4}
SPEEDS["1, 1, 1/2, 1/4"] = 1, 1, 0.5, 0.25
OPTIMIZERS = {
    "SGD": partial(torch.optim.SGD, lr=0.05, momentum=0.9),
    "AdamW": partial(torch.optim.AdamW, lr=0.002),
}


def train(
    code: str | None,
    place: int,
    speeds: Sequence[float],
    name: str,
    seed: int,
    is_dense: bool = False,
) -> float:
    """Each class is four clouds of points. Without a code, `place` is a rank of a cluster."""
    torch.manual_seed(seed)
    centres = 0.75 * torch.randn(CLASSES, 4, 32)

    def samples(count: int, classes: Tensor) -> tuple[Tensor, Tensor]:
        labels = classes[torch.randint(len(classes), (count,))]
        return centres[labels, torch.randint(4, (count,))] + torch.randn(count, 32), labels

    test, hidden = samples(8000, torch.arange(CLASSES)), (nn.Linear(32, 192), nn.Linear(192, 192))
    model = nn.Sequential(hidden[0], nn.ReLU(), hidden[1], nn.ReLU(), nn.Linear(192, CLASSES))
    optimizer: Any = OPTIMIZERS[name](model.parameters(), fused=True)
    count, classes = round(BATCH * sum(speeds)), torch.arange(CLASSES)
    if not is_dense:
        optimizer = gsbp_ray.CompressedOptimizer(optimizer, model, seed=seed, join=code or "")
        count, classes = BATCH, classes.chunk(len(speeds))[place]
    torch.manual_seed(100 * seed + place)
    for step in range(STEPS):
        started, (inputs, labels) = time.monotonic(), samples(count, classes)
        share = 0.5 + 0.5 * math.cos(math.pi * step / STEPS)
        optimizer.param_groups[0]["lr"] = share * optimizer.defaults["lr"]
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        if code:
            time.sleep(max(started + PADDED_STEP_S / speeds[place] - time.monotonic(), 0))
        optimizer.step()
        if code and optimizer.finished:
            break
    if not is_dense:
        optimizer.finish()
    return round(100 * float((model(test[0]).argmax(1) == test[1]).float().mean()), 2)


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
    for name in OPTIMIZERS
}


def table(results: Results) -> Rows:
    yield ["Optimizer", "The sites' speeds", "Dense, %", "Cluster, %", "Hub, %", "Hub less dense"]
    for name in OPTIMIZERS:
        for label in SPEEDS:
            rows = [results[f"{name}/{label}/{seed}"] for seed in SEEDS]
            means = (
                f"{mean(row[key] for row in rows):.1f}" if key in rows[0] else ""
                for key in ("dense", "cluster", "hub")
            )
            yield [name, label, *means, with_interval([row["hub"] - row["dense"] for row in rows])]
