"""Quality where each replica has data of its own kind."""

from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from torch import nn

import gsbp_ray
from benchmarks.quality.paired import with_interval
from benchmarks.saved import Results, Rows
from benchmarks.workloads import corpus
from benchmarks.workloads.text import adamw, small_transformer
from gsbp_ray.spec.recipe import OptimizerSpec
from harness.ranks import run_ranks

STEPS, SEEDS, CLASSES, TEXT_RATE = 1000, (1, 2, 3), 10, 0.012
METHODS = "dense", "gsbp"
TASKS = {f"{name} on {n}": (n, name) for name in ("AdamW", "SGD") for n in (2, 5)}
TASKS["text on 2"] = 2, "text"


def classify(rank: int, replicas: int, name: str, method: str, seed: int) -> float:
    """The labels come from a random linear map, and each replica sees some of the classes."""
    torch.manual_seed(seed)
    teacher, test, inputs = torch.randn(32, CLASSES), torch.randn(8000, 32), torch.randn(10**5, 32)
    inputs = inputs[(inputs @ teacher).argmax(1) * replicas // CLASSES == rank]
    labels, hidden = (inputs @ teacher).argmax(1), (nn.Linear(32, 256), nn.Linear(256, 128))
    model = nn.Sequential(hidden[0], nn.ReLU(), hidden[1], nn.ReLU(), nn.Linear(128, CLASSES))
    inner: Any = torch.optim.AdamW(model.parameters(), fused=True)
    if name == "SGD":
        inner = torch.optim.SGD(model.parameters(), 0.05, 0.9, fused=True)
    optimizer = gsbp_ray.CompressedOptimizer(inner, model, method, seed=seed)
    for rows in torch.randint(len(inputs), (STEPS, 64)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs[rows]), labels[rows]).backward()
        optimizer.step()
    optimizer.finish()
    right = model(test).argmax(1) == (test @ teacher).argmax(1)
    return 100 * float(right.float().mean())


def model_text(rank: int, folder: Path, method: str, seed: int) -> float:
    """One replica reads documentation, and the other arithmetic problems. Both are scored."""
    sources = corpus.read_bytes(folder), corpus.read_problems(folder)
    torch.manual_seed(seed)
    model, order = small_transformer(), torch.Generator().manual_seed(seed)
    inner = adamw(model.parameters(), TEXT_RATE)
    optimizer = gsbp_ray.CompressedOptimizer(inner, model, method, seed=seed)
    for step in range(STEPS):
        optimizer.param_groups[0]["lr"] = OptimizerSpec(lr=TEXT_RATE).rate_at(step, STEPS)
        optimizer.zero_grad()
        model(corpus.draw_sequences(sources[rank][0], 16, order)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1, foreach=True)
        optimizer.step()
    optimizer.finish()
    with torch.no_grad():
        return mean(float(model(held_out["test"])) for _, held_out in sources)


def run(task: str, method: str, seed: int, folder: Path) -> Results:
    replicas, name = TASKS[task]
    call: Any = (model_text, folder) if name == "text" else (classify, replicas, name)
    return {"score": round(run_ranks(replicas, *call, method, seed, deadline_s=3600)[0], 4)}


TRIALS = {f"{t}/{m}/{s}": partial(run, t, m, s) for s in SEEDS for t in TASKS for m in METHODS}


def table(results: Results) -> Rows:
    yield ["Task and replicas", "Dense", "`gsbp`", "Difference"]
    for task, (_, name) in TASKS.items():
        scores = [[results[f"{task}/{m}/{seed}"]["score"] for seed in SEEDS] for m in METHODS]
        pairs, is_loss = zip(*scores, strict=True), name == "text"
        changes = [100 * (ours / dense - 1) if is_loss else ours - dense for dense, ours in pairs]
        means = (f"{mean(own):.3f}" if is_loss else f"{mean(own):.1f}%" for own in scores)
        yield [task, *means, with_interval(changes) + ("%" if is_loss else " points")]
