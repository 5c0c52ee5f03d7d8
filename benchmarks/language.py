"""Held-out loss of a small transformer on bytes, against dense, with paired seeds.

    python -m benchmarks.language FOLDER [PATTERN...]

FOLDER holds python-docs.txt. A pattern, such as "*/dense/*/1", picks trials by
recipe/method/rate/seed. Every rank is a real process, with `CompressedOptimizer` or the hook.
"""

import os
import time
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import gsbp_ray
from benchmarks import arguments, machine
from benchmarks.transformer import Transformer
from gsbp_ray.spec.recipe import OptimizerSpec
from gsbp_ray.training.allocator import allocator_environment
from harness.ranks import run_ranks

SEEDS, CONTEXT = (1, 2, 3), 48
DENSE_RATES, RATE = (0.006, 0.012), 0.012
SWEPT_RATES = (0.003, 0.012, 0.048, 0.192)
# Of every 20 pieces of 4 KB, the first was for tuning the method, and the second gives the figures.
_PIECE, _PIECES = 4096, 20
_DAY_S = 86_400


class Trial(NamedTuple):
    replicas: int  # one replica with the whole batch is dense training
    settings: dict[str, Any]
    lr: float = RATE
    steps: int = 1000
    batch: int = 64  # in all
    hook: bool = False
    # A step waits this long, as if the model were larger, so that `auto` has time to hide bytes in.
    pause_s: float = 0


def trials() -> dict[str, Trial]:
    earlier = {"shared_momentum": False}
    long = {f"dense/{lr}": Trial(1, {}, lr) for lr in DENSE_RATES}
    compared = {f"{replicas} replicas": Trial(replicas, {}) for replicas in (2, 4, 8, 16)} | {
        "8 replicas, auto": Trial(8, {"ratio": "auto"}, pause_s=0.2),
        "8 replicas, 30x": Trial(8, {"ratio": 30}),
        "8 replicas, delay 1": Trial(8, {"delay": 1}),
        "8 replicas, 300x, delay 1": Trial(8, {"ratio": 300, "delay": 1}),
        "8 replicas, no shared momentum": Trial(8, earlier),
        "4 replicas, hook": Trial(4, {}, hook=True),
        "4 replicas, hook, no extrapolation": Trial(4, {"restraint": False}, hook=True),
    }
    long |= {f"{label}/{RATE}": trial for label, trial in compared.items()}
    swept = {"dense": Trial(1, {}), "gsbp": Trial(4, {}), "no shared momentum": Trial(4, earlier)}
    sweep = {
        f"{label}/{lr}": trial._replace(lr=lr, steps=250, batch=32)
        for lr in SWEPT_RATES
        for label, trial in swept.items()
    }
    return {f"long/{k}": v for k, v in long.items()} | {f"sweep/{k}": v for k, v in sweep.items()}


def read_text(folder: str) -> tuple[Tensor, dict[str, Tensor]]:
    """The training bytes, and the held-out sequences of "validation" and "test"."""
    content = bytearray(Path(folder, "python-docs.txt").read_bytes())
    pieces = torch.frombuffer(content, dtype=torch.uint8)[: len(content) // _PIECE * _PIECE]
    pieces = pieces.view(-1, _PIECE)
    place = torch.arange(len(pieces)) % _PIECES
    held_out = {
        split: pieces[place == index].unfold(1, CONTEXT + 1, 4 * (CONTEXT + 1)).flatten(0, 1).long()
        for index, split in enumerate(("validation", "test"))
    }
    return pieces[place > 1].flatten(), held_out


def draw_sequences(
    text: Tensor, count: int, order: torch.Generator, rank: int = 0, ranks: int = 1
) -> Tensor:
    """This rank's share of `count` sequences that start at random places."""
    starts = torch.randint(len(text) - CONTEXT - 1, (count, 1), generator=order)
    return text[starts.tensor_split(ranks)[rank] + torch.arange(CONTEXT + 1)].long()


def small_transformer() -> Transformer:
    return Transformer(layers=2, width=64, heads=4, context=CONTEXT)


def adamw(
    parameters: Iterable[Tensor], lr: float = RATE, momentum: float = 0.9
) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, lr, (momentum, 0.98), weight_decay=0.1, fused=True)


def train(rank: int, folder: str, trial: Trial, seed: int) -> dict[str, Any]:
    text, splits = read_text(folder)
    held_out = splits["test"]
    torch.manual_seed(seed)
    module: nn.Module
    module = model = small_transformer()
    optimizer: Any = adamw(model.parameters(), trial.lr)
    settings: dict[str, Any] = {"seed": seed, "timeout_s": _DAY_S, **trial.settings}
    if trial.hook:
        module = DistributedDataParallel(model)
        exchange: Any = gsbp_ray.register_ddp_hook(module, **settings)
    else:
        exchange = optimizer = gsbp_ray.CompressedOptimizer(optimizer, model, **settings)

    schedule, order = OptimizerSpec(lr=trial.lr), torch.Generator().manual_seed(seed)
    for step in range(trial.steps):
        sequences = draw_sequences(text, trial.batch, order, rank, trial.replicas)
        optimizer.param_groups[0]["lr"] = schedule.rate_at(step, trial.steps)
        optimizer.zero_grad()
        module(sequences).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1, foreach=True)
        time.sleep(trial.pause_s)
        optimizer.step()

    with exchange.global_weights(), torch.no_grad():
        parts = held_out[rank :: trial.replicas].split(128)
        total = torch.stack([model(part) * len(part) for part in parts]).sum()
    dist.all_reduce(total)
    result = {"loss": round(float(total) / len(held_out), 4)}
    result["compression_ratio"] = exchange.stats().compression_ratio
    if trial.settings.get("ratio") == "auto":
        result["decisions"] = [[d["step"], d["ratio"], d["delay"]] for d in exchange.decisions()]
    return result


def main(folder: str, *patterns: str) -> None:
    os.environ |= allocator_environment()
    machine.share_cores_calmly()
    known = {f"{name}/{seed}": (trial, seed) for seed in SEEDS for name, trial in trials().items()}
    for name in arguments.matching(known, patterns):
        if machine.lacks("language", name):
            print(f"Training {name}", flush=True)
            trial, seed = known[name]
            try:
                result = run_ranks(trial.replicas, train, folder, trial, seed, deadline_s=_DAY_S)[0]
            except gsbp_ray.NonFiniteError:
                result = {"loss": None}
            machine.add("language", name, result)


if __name__ == "__main__":
    main(*arguments.data_and_names(__doc__))
