"""The host's part in a step, which a GPU has to wait for."""

import statistics
from functools import partial
from pathlib import Path

import torch

from benchmarks.saved import Results, Rows
from harness.tiny_tensors import added_operations, plain_and_compressed, step_ms

TURNS, STEPS = 31, 40


def measure(replicas: int, _: Path) -> Results:
    torch.set_num_threads(1)
    both = plain_and_compressed(replicas)
    turns = [[step_ms(each, STEPS) for each in both] for _ in range(TURNS)]
    return {
        "plain_ms": round(statistics.median(alone for alone, _ in turns), 3),
        "added_ms": round(statistics.median(ours - alone for alone, ours in turns), 3),
        "added_operations": added_operations(replicas),
    }


TRIALS = {str(replicas): partial(measure, replicas) for replicas in (2, 4, 16)}


def table(results: Results) -> Rows:
    yield ["Replicas", "Fused SGD, ms", "Added, ms", "Added operations"]
    for replicas, row in results.items():
        times = (f"{row[key]:.2f}" for key in ("plain_ms", "added_ms"))
        yield [replicas, *times, str(row["added_operations"])]
