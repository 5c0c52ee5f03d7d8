"""A transformer's held-out loss as replicas are added. One replica is dense training."""

from functools import partial
from pathlib import Path
from statistics import mean
from typing import NamedTuple

import torch
from torch import nn

from benchmarks.quality.paired import by_seed, with_interval
from benchmarks.saved import Results, Rows
from benchmarks.training import Training
from benchmarks.workloads.text import LargeText, Text, adamw
from gsbp_ray.compression.replica.optimizer_chain import OptimizerChain
from harness.ranks import run_ranks

SEEDS = 1, 2, 3
_DAY_S = 86_400


class Recipe(NamedTuple):
    title: str
    workload: type[Text]
    steps: int
    batch: int  # in all
    rates: dict[int, tuple[float, ...]]  # by replicas; the first seed's validation loss picks one


class WithMuon(Text):
    """On the hidden matrices. Its steps are scaled to AdamW's size, so one rate serves both."""

    def optimizer(self, model: nn.Module, lr: float, momentum: float) -> torch.optim.Optimizer:
        hidden = {p for p in model.blocks.parameters() if p.dim() == 2}
        matrices, others = (
            [p for p in model.parameters() if (p in hidden) == x] for x in (True, False)
        )
        muon = torch.optim.Muon(matrices, lr, adjust_lr_fn="match_rms_adamw")
        return OptimizerChain([muon, adamw(others, lr, momentum)])


RECIPES = {
    "small": Recipe(
        "0.1 M", Text, 1000, 64, {1: (0.006, 0.012)} | dict.fromkeys((2, 4, 8, 16), (0.012,))
    ),
    "large": Recipe(
        "5 M", LargeText, 500, 16, dict.fromkeys((1, 4), (0.001, 0.002, 0.004)) | {8: (0.002,)}
    ),
    "muon": Recipe(
        "0.1 M, Muon", WithMuon, 1000, 32, {1: (0.006, 0.012, 0.024), 4: (0.012, 0.024)}
    ),
}


def train(rank: int, folder: Path, recipe: Recipe, lr: float, seed: int) -> Results:
    workload = recipe.workload(folder)
    workload.batch_size, workload.bf16 = recipe.batch, False
    options = {"method": "gsbp", "lr": lr, "momentum": 0.9, "timeout_s": _DAY_S}
    training = Training(workload, options, recipe.steps, seed)
    training.advance(recipe.steps)
    test, validation = (training.evaluate(split)["loss"] for split in ("test", "validation"))
    ratio = training.exchange.stats().compression_ratio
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
