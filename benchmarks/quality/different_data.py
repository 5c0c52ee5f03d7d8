"""Quality where each replica has data of its own kind."""

from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

from benchmarks.quality.paired import with_interval
from benchmarks.saved import Results, Rows
from benchmarks.training import Training
from benchmarks.workloads import corpus
from benchmarks.workloads.classes import LinearClasses
from benchmarks.workloads.text import MixedText
from harness.ranks import run_ranks

STEPS, SEEDS, RATES = 1000, (1, 2, 3), {"AdamW": 0.001, "SGD": 0.05, "text": 0.012}
METHODS = "dense", "gsbp"
TASKS = {f"{name} on {n}": (n, name) for name in ("AdamW", "SGD") for n in (2, 5)}
TASKS["text on 2"] = 2, "text"


def train(rank: int, task: str, method: str, seed: int, folder: Path) -> float:
    """A replica has some of the classes, or else one of documentation and arithmetic problems."""
    replicas, name = TASKS[task]
    if name == "text":
        corpora = corpus.read_bytes(folder), corpus.read_problems(folder)
        workload = MixedText(corpora, [corpora[rank][0]], batch_size=16)
    else:
        workload = LinearClasses(name, rank, replicas)
    training = Training(workload, {"method": method, "lr": RATES[name]}, STEPS, seed)
    training.complete()
    [score] = workload.evaluate(training.model, "test").values()
    return round(score, 4)


def run(task: str, *arguments: Any) -> Results:
    return {"score": run_ranks(TASKS[task][0], train, task, *arguments, deadline_s=3600)[0]}


TRIALS = {f"{t}/{m}/{s}": partial(run, t, m, s) for s in SEEDS for t in TASKS for m in METHODS}


def table(results: Results) -> Rows:
    yield ["Task and replicas", "Dense", "`gsbp`", "Difference"]
    for task, (_, name) in TASKS.items():
        scores = [[results[f"{task}/{m}/{seed}"]["score"] for seed in SEEDS] for m in METHODS]
        pairs, is_loss = zip(*scores, strict=True), name == "text"
        changes = [100 * (ours / dense - 1) if is_loss else ours - dense for dense, ours in pairs]
        means = (f"{mean(own):.3f}" if is_loss else f"{mean(own):.1f}%" for own in scores)
        yield [task, *means, with_interval(changes) + ("%" if is_loss else " points")]
