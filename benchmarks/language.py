"""Held-out loss of a small transformer on bytes, against dense, with paired seeds.

    python -m benchmarks.language FOLDER [PATTERN...]

FOLDER holds python-docs.txt. A pattern, such as "*/dense/*/1", picks trials by
recipe/method/rate/seed. Every rank is a real process.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

import gsbp_ray
from benchmarks import arguments, machine, tokens
from benchmarks.transformer import Transformer
from gsbp_ray.spec.recipe import OptimizerSpec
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
    large: bool = False  # 5 M parameters on BPE tokens, in place of 0.1 M on bytes
    muon: bool = False  # on the hidden matrices


# Dense against four replicas. The first seed's validation loss picks the rate of each.
PAIRS = {
    "large": (Trial(4, {}, steps=500, batch=16, large=True), (0.001, 0.002, 0.004)),
    "muon": (Trial(4, {}, batch=32, muon=True), (0.006, 0.012, 0.024)),
}


def trials() -> dict[str, Trial]:
    earlier = {"shared_momentum": False}
    long = {f"dense/{lr}": Trial(1, {}, lr) for lr in DENSE_RATES}
    compared = {f"{replicas} replicas": Trial(replicas, {}) for replicas in (2, 4, 8, 16)} | {
        "8 replicas, 30x": Trial(8, {"ratio": 30}),
        "8 replicas, delay 1": Trial(8, {"delay": 1}),
        "8 replicas, 300x, delay 1": Trial(8, {"ratio": 300, "delay": 1}),
        "8 replicas, no shared momentum": Trial(8, earlier),
    }
    long |= {f"{label}/{RATE}": trial for label, trial in compared.items()}
    swept = {"dense": Trial(1, {}), "gsbp": Trial(4, {}), "no shared momentum": Trial(4, earlier)}
    sweep = {
        f"{label}/{lr}": trial._replace(lr=lr, steps=250, batch=32)
        for lr in SWEPT_RATES
        for label, trial in swept.items()
    }
    recipes = {"long": long, "sweep": sweep}
    for recipe, (trial, rates) in PAIRS.items():
        recipes[recipe] = {
            f"{label}/{lr}": trial._replace(replicas=replicas, lr=lr)
            for label, replicas in (("dense", 1), ("gsbp", 4))
            for lr in rates
        }
    return {f"{r}/{name}": trial for r, own in recipes.items() for name, trial in own.items()}


def read_pieces(folder: str) -> dict[str, Tensor]:
    """The bytes of "training", "validation" and "test", with a row for each piece."""
    content = bytearray(Path(folder, "python-docs.txt").read_bytes())
    pieces = torch.frombuffer(content, dtype=torch.uint8)[: len(content) // _PIECE * _PIECE]
    pieces = pieces.view(-1, _PIECE)
    place = torch.arange(len(pieces)) % _PIECES
    chosen = {"training": place > 1, "validation": place == 0, "test": place == 1}
    return {split: pieces[rows] for split, rows in chosen.items()}


def read_text(folder: str) -> tuple[Tensor, dict[str, Tensor]]:
    """The training bytes, and the held-out sequences of "validation" and "test"."""
    pieces = read_pieces(folder)
    training = pieces.pop("training").flatten()
    return training, {
        split: rows.unfold(1, CONTEXT + 1, 4 * (CONTEXT + 1)).flatten(0, 1).long()
        for split, rows in pieces.items()
    }


def draw_sequences(
    text: Tensor,
    count: int,
    order: torch.Generator,
    rank: int = 0,
    ranks: int = 1,
    context: int = CONTEXT,
) -> Tensor:
    """This rank's share of `count` sequences that start at random places."""
    starts = torch.randint(len(text) - context - 1, (count, 1), generator=order)
    return text[starts.tensor_split(ranks)[rank] + torch.arange(context + 1)].long()


def small_transformer() -> Transformer:
    return Transformer(layers=2, width=64, heads=4, context=CONTEXT)


def adamw(
    parameters: Iterable[Tensor], lr: float = RATE, momentum: float = 0.9
) -> torch.optim.Optimizer:
    return torch.optim.AdamW(parameters, lr, (momentum, 0.98), weight_decay=0.1, fused=True)


def with_muon(model: Transformer, lr: float) -> list[torch.optim.Optimizer]:
    """Muon's steps are scaled to AdamW's size, so that one rate serves both."""
    hidden = {p for p in model.blocks.parameters() if p.dim() == 2}
    matrices, others = (
        [p for p in model.parameters() if (p in hidden) == x] for x in (True, False)
    )
    return [torch.optim.Muon(matrices, lr, adjust_lr_fn="match_rms_adamw"), adamw(others, lr)]


def train(rank: int, folder: str, trial: Trial, seed: int) -> dict[str, Any]:
    torch.manual_seed(seed)
    if trial.large:
        text, held_out = tokens.read_tokens(folder, read_pieces(folder))
        model = Transformer(4, 256, 4, tokens.CONTEXT, tokens.VOCABULARY)
    else:
        (text, held_out), model = read_text(folder), small_transformer()
    optimizer: Any = (
        with_muon(model, trial.lr) if trial.muon else adamw(model.parameters(), trial.lr)
    )
    settings: dict[str, Any] = {"seed": seed, "timeout_s": _DAY_S, **trial.settings}
    optimizer = gsbp_ray.CompressedOptimizer(optimizer, model, **settings)

    schedule, order = OptimizerSpec(lr=trial.lr), torch.Generator().manual_seed(seed)
    for step in range(trial.steps):
        sequences = draw_sequences(
            text, trial.batch, order, rank, trial.replicas, len(model.positions)
        )
        for group in optimizer.param_groups:
            group["lr"] = schedule.rate_at(step, trial.steps)
        optimizer.zero_grad()
        model(sequences).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1, foreach=True)
        optimizer.step()

    def loss_on(split: str) -> float:
        parts = held_out[split][rank :: trial.replicas].split(64)
        total = torch.stack([model(part) * len(part) for part in parts]).sum()
        dist.all_reduce(total)
        return round(float(total) / len(held_out[split]), 4)

    with optimizer.global_weights(), torch.no_grad():
        result: dict[str, Any] = {"loss": loss_on("test"), "validation_loss": loss_on("validation")}
    result["compression_ratio"] = optimizer.stats().compression_ratio
    return result


def run_missing(suite: str, folder: str, known: dict[str, tuple[Trial, int]]) -> None:
    """`known` has each trial with its seed. Quality does not depend on the processor."""
    machine.share_cores_calmly()
    for name, (trial, seed) in known.items():
        if name not in machine.load(suite):
            print(f"Training {name}", flush=True)
            if trial.large:
                tokens.read_tokens(folder, read_pieces(folder))  # or every rank would write them
            try:
                result = run_ranks(trial.replicas, train, folder, trial, seed, deadline_s=_DAY_S)[0]
            except gsbp_ray.NonFiniteError:
                result = {"loss": None}
            machine.add(suite, name, result)


def main(folder: str, *patterns: str) -> None:
    known = {f"{name}/{seed}": (trial, seed) for seed in SEEDS for name, trial in trials().items()}
    run_missing("language", folder, {n: known[n] for n in arguments.matching(known, patterns)})


if __name__ == "__main__":
    main(*arguments.data_and_names(__doc__))
