"""A site of two shards beside a site of one, against dense training on as many samples."""

import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from benchmarks.saved import Results, Rows
from benchmarks.training import Training
from benchmarks.transformer import Transformer
from benchmarks.workloads.text import Text
from gsbp_ray.compression.replica.sharding import whole_of
from harness.ranks import run_ranks
from harness.sites import LiveHub

STEPS, SEEDS, BATCH, SHARDS, RATES = 800, (1, 2), 16, (2, 1), (0.006, 0.012)
# Two cores cannot be three workers and a hub. So each step sleeps out the rest of this.
PADDED_STEP_S = 0.05


class ShardedText(Text):
    """Over the ranks of one site, which has batches of its own."""

    def model(self) -> Transformer:
        model, workers = super().model(), dist.get_world_size()
        for part in (*model.blocks, model) if workers > 1 else ():
            fully_shard(part, mesh=init_device_mesh("cpu", (workers,)))
        return model

    def batches(self, seed: int) -> Iterator[Tensor]:
        return super().batches(10 * seed + dist.get_world_size())


def train(rank: int, folder: Path, lr: float, seed: int, code: str | None = None) -> Results:
    """Without a code, it is dense training."""
    workload = ShardedText(folder)
    workload.batch_size = BATCH * (dist.get_world_size() if code else sum(SHARDS))
    options = {"method": "gsbp", "join": code} if code else {"method": "none"}
    training = Training(workload, options | {"lr": lr, "momentum": 0.9}, STEPS, seed)
    training.complete(PADDED_STEP_S if code else 0)
    model = training.model
    weights = torch.cat([whole_of(each).detach().flatten() for each in model.parameters()])
    with torch.no_grad():
        losses = {name: workload.evaluate(model, name)["loss"] for name in ("test", "validation")}
    return losses | {"weights": weights}


def run(seed: int, folder: Path) -> Results:
    """The sites keep dense training's better rate."""
    dense = {lr: run_ranks(1, train, folder, lr, seed, deadline_s=3600)[0] for lr in RATES}
    lr = min(RATES, key=lambda rate: dense[rate]["validation"])
    with (
        tempfile.TemporaryDirectory() as home,
        LiveHub(home, min=len(SHARDS)) as hub,
        ThreadPoolExecutor() as pool,
    ):
        work = train, folder, lr, seed, hub.code
        first, second = pool.map(lambda ranks: run_ranks(ranks, *work, deadline_s=3600)[0], SHARDS)
    difference = float((first["weights"] - second["weights"]).abs().max())
    return {"lr": lr, "dense": dense[lr]["test"], "sites": first["test"], "difference": difference}


TRIALS = {str(seed): partial(run, seed) for seed in SEEDS}


def table(results: Results) -> Rows:
    yield ["Seed", "Dense", "The sites", "Over dense", "Largest difference between their weights"]
    for seed in TRIALS:
        dense, sites, difference = (results[seed][key] for key in ("dense", "sites", "difference"))
        yield [seed, f"{dense:.3f}", f"{sites:.3f}", f"{sites / dense - 1:+.1%}", f"{difference:g}"]
