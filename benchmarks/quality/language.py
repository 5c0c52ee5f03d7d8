"""A transformer's held-out loss as replicas are added. One replica is dense training."""

from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

import torch

import gsbp_ray
from benchmarks.quality.paired import by_seed, with_interval
from benchmarks.saved import Results, Rows
from benchmarks.transformer import Transformer
from benchmarks.workloads.text import LargeText, Text, adamw
from gsbp_ray.spec.recipe import OptimizerSpec
from harness.ranks import run_ranks

SEEDS = 1, 2, 3
_DAY_S = 86_400


class Recipe(NamedTuple):
    title: str
    workload: type[Text]
    steps: int
    batch: int  # in all
    rates: dict[int, tuple[float, ...]]  # by replicas; the first seed's validation loss picks one
    muon: bool = False  # on the hidden matrices


RECIPES = {
    "small": Recipe(
        "0.1 M", Text, 1000, 64, {1: (0.006, 0.012)} | dict.fromkeys((2, 4, 8, 16), (0.012,))
    ),
    "large": Recipe("5 M", LargeText, 500, 16, dict.fromkeys((1, 4), (0.001, 0.002, 0.004))),
    "muon": Recipe(
        "0.1 M, Muon", Text, 1000, 32, {1: (0.006, 0.012, 0.024), 4: (0.012, 0.024)}, muon=True
    ),
}


def with_muon(model: Transformer, lr: float) -> list[torch.optim.Optimizer]:
    """Muon's steps are scaled to AdamW's size, so that one rate serves both."""
    hidden = {p for p in model.blocks.parameters() if p.dim() == 2}
    matrices, others = (
        [p for p in model.parameters() if (p in hidden) == x] for x in (True, False)
    )
    return [torch.optim.Muon(matrices, lr, adjust_lr_fn="match_rms_adamw"), adamw(others, lr)]


def train(rank: int, folder: Path, recipe: Recipe, lr: float, seed: int) -> Results:
    workload = recipe.workload(folder)
    workload.batch_size, workload.bf16 = recipe.batch, False
    torch.manual_seed(seed)
    model = workload.model()
    inner: Any = with_muon(model, lr) if recipe.muon else adamw(model.parameters(), lr)
    optimizer = gsbp_ray.CompressedOptimizer(inner, model, seed=seed, timeout_s=_DAY_S)
    schedule, batches = OptimizerSpec(lr=lr), workload.batches(seed)
    for step in range(recipe.steps):
        for group in optimizer.param_groups:
            group["lr"] = schedule.rate_at(step, recipe.steps)
        optimizer.zero_grad()
        workload.backward(model, next(batches))
        optimizer.step()
    with optimizer.global_weights(), torch.no_grad():
        test, validation = (workload.evaluate(model, s)["loss"] for s in ("test", "validation"))
    ratio = optimizer.stats().compression_ratio
    return {"loss": test, "validation_loss": validation, "compression_ratio": ratio}


def run(recipe: Recipe, replicas: int, lr: float, seed: int, folder: Path) -> Results:
    return run_ranks(replicas, train, folder, recipe, lr, seed, deadline_s=_DAY_S)[0]


TRIALS = {
    f"{name}/{replicas}/{lr}/{seed}": partial(run, recipe, replicas, lr, seed)
    for seed in SEEDS
    for name, recipe in RECIPES.items()
    for replicas, rates in recipe.rates.items()
    for lr in rates
}


def table(results: Results) -> Rows:
    def at_best_rate(name: str, replicas: int) -> dict[str, float]:
        tried = (
            by_seed(results, f"{name}/{replicas}/{lr}") for lr in RECIPES[name].rates[replicas]
        )
        best = min(tried, key=lambda runs: runs["1"]["validation_loss"])
        return {seed: run["loss"] for seed, run in best.items()}

    yield ["Transformer", "Steps", "Replicas", "Seeds", "Dense", "`gsbp`", "Over dense, %"]
    for name, recipe in RECIPES.items():
        dense = at_best_rate(name, 1)
        for replicas in list(recipe.rates)[1:]:
            ours = at_best_rate(name, replicas)
            counts = (f"{count:,}" for count in (recipe.steps, replicas, len(ours)))
            losses = (f"{mean(each[seed] for seed in ours):.3f}" for each in (dense, ours))
            changes = [100 * (loss / dense[seed] - 1) for seed, loss in ours.items()]
            yield [recipe.title, *counts, *losses, with_interval(changes)]
