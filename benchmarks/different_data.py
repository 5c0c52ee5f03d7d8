"""Quality where each replica has data of its own kind, against dense, with paired seeds.

    python -m benchmarks.different_data FOLDER [PATTERN...]

FOLDER holds python-docs.txt and gsm8k-train.jsonl. A pattern, such as "text/*/1", picks trials by
task/method/seed.
"""

import json
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from torch import Tensor, nn

import gsbp_ray
from benchmarks import arguments, language, machine
from benchmarks.accuracy_tables import with_interval
from benchmarks.machine import Results, Rows
from gsbp_ray.spec.recipe import OptimizerSpec
from harness.ranks import run_ranks

STEPS, SEEDS, CLASSES = 1000, (1, 2, 3), 10
METHODS = "dense", "gsbp", "uncorrected"
TASKS = {f"{name} on {n}": (n, name) for name in ("AdamW", "SGD") for n in (2, 5)}
TASKS["text on 2"] = 2, "text"


def compress(optimizer: Any, model: nn.Module, method: str, seed: int) -> Any:
    name = "dense" if method == "dense" else "gsbp"
    compressed = gsbp_ray.CompressedOptimizer(optimizer, model, name, seed=seed)
    if method == "uncorrected":
        vars(compressed._synchronizer.method)["drift"] = None
    return compressed


def classify(rank: int, replicas: int, name: str, method: str, seed: int) -> tuple[float, Any]:
    """The labels come from a random linear map, and each replica sees some of the classes."""
    torch.manual_seed(seed)
    teacher, test, inputs = torch.randn(32, CLASSES), torch.randn(8000, 32), torch.randn(10**5, 32)
    inputs = inputs[(inputs @ teacher).argmax(1) * replicas // CLASSES == rank]
    labels, hidden = (inputs @ teacher).argmax(1), (nn.Linear(32, 256), nn.Linear(256, 128))
    model = nn.Sequential(hidden[0], nn.ReLU(), hidden[1], nn.ReLU(), nn.Linear(128, CLASSES))
    inner: Any = torch.optim.AdamW(model.parameters(), fused=True)
    if name == "SGD":
        inner = torch.optim.SGD(model.parameters(), 0.05, 0.9, fused=True)
    optimizer = compress(inner, model, method, seed)
    for rows in torch.randint(len(inputs), (STEPS, 64)):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs[rows]), labels[rows]).backward()
        optimizer.step()
    optimizer.finish()
    right = model(test).argmax(1) == (test @ teacher).argmax(1)
    return 100 * float(right.float().mean()), optimizer.stats()


def read_problems(folder: str) -> tuple[Tensor, Tensor]:
    """The training bytes, and held-out sequences from the last twentieth."""
    rows = map(json.loads, Path(folder, "gsm8k-train.jsonl").read_text().splitlines())
    content = "\n\n".join(f"{row['question']}\n{row['answer']}" for row in rows).encode()
    text, length = torch.frombuffer(bytearray(content), dtype=torch.uint8), language.CONTEXT + 1
    training, held_out = text.tensor_split([len(text) * 19 // 20])
    return training, held_out.unfold(0, length, 2 * length).long()


def model_text(rank: int, folder: str, method: str, seed: int) -> tuple[float, Any]:
    """One replica reads documentation, and the other arithmetic problems. Both are scored."""
    documentation, held_out = language.read_text(folder)
    sources = (documentation, held_out["test"]), read_problems(folder)
    torch.manual_seed(seed)
    model, order = language.small_transformer(), torch.Generator().manual_seed(seed)
    optimizer = compress(language.adamw(model.parameters()), model, method, seed)
    for step in range(STEPS):
        optimizer.param_groups[0]["lr"] = OptimizerSpec(lr=language.RATE).rate_at(step, STEPS)
        optimizer.zero_grad()
        model(language.draw_sequences(sources[rank][0], 16, order)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1, foreach=True)
        optimizer.step()
    optimizer.finish()
    with torch.no_grad():
        return mean(float(model(sequences)) for _, sequences in sources), optimizer.stats()


def table(results: Results) -> Rows:
    yield ["Task", "Dense", "`gsbp`", "Uncorrected", "`gsbp` less dense", "Other bytes, %"]
    for task, (_, name) in TASKS.items():
        runs = {m: [results[f"{task}/{m}/{seed}"] for seed in SEEDS] for m in METHODS}
        scores = {method: [run["score"] for run in own] for method, own in runs.items()}
        pairs = zip(scores["gsbp"], scores["dense"], strict=True)
        is_loss = name == "text"
        changes = [100 * (ours / dense - 1) if is_loss else ours - dense for ours, dense in pairs]
        yield [
            task,
            *(f"{mean(own):.3f}" if is_loss else f"{mean(own):.1f}%" for own in scores.values()),
            with_interval(changes) + ("%" if is_loss else " points"),
            f"{max(100 * run['other_bytes'] / run['bytes_sent'] for run in runs['gsbp']):.0f}",
        ]


def main(folder: str, *patterns: str) -> None:
    machine.share_cores_calmly()
    known = {f"{t}/{m}/{seed}": (t, m, seed) for seed in SEEDS for t in TASKS for m in METHODS}
    for trial in arguments.matching(known, patterns):
        if trial not in machine.load("different_data"):
            task, method, seed = known[trial]
            replicas, name = TASKS[task]
            call: Any = (model_text, folder) if name == "text" else (classify, replicas, name)
            score, stats = run_ranks(replicas, *call, method, seed, deadline_s=3600)[0]
            sent = {"bytes_sent": stats.bytes_sent, "other_bytes": stats.other_bytes}
            machine.add("different_data", trial, {"score": round(score, 4), **sent})


if __name__ == "__main__":
    main(*arguments.data_and_names(__doc__))
