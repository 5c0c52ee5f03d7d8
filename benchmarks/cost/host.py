"""The host's part in a step, which a GPU has to wait for: 160 tensors so tiny that it is all.

The peers mirror one process, so no time goes to a network or to waiting.
"""

import statistics
import time
from functools import partial
from pathlib import Path

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode

import gsbp_ray
from benchmarks.saved import Results, Rows
from harness.echo import EchoTransport

TENSORS, VALUES, TURNS, STEPS = 160, 256, 31, 40
_FIRST_STEPS = 70  # which pass the early checks of the data


class Dispatched(TorchDispatchMode):
    """Counts torch's operations, views included."""

    count = 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):  # type: ignore[no-untyped-def]
        self.count += 1
        return operation(*arguments, **keywords or {})


def plain_and_compressed(replicas: int) -> list[Optimizer]:
    torch.manual_seed(0)
    models = [nn.ParameterList(torch.randn(VALUES) for _ in range(TENSORS)) for _ in range(2)]
    for tensor in *models[0], *models[1]:
        tensor.grad = torch.randn(VALUES)
    plain, inner = (torch.optim.SGD(model.parameters(), 0.001, 0.9, fused=True) for model in models)
    both = [plain, gsbp_ray.CompressedOptimizer(inner, models[1], group=EchoTransport(replicas))]
    for optimizer in both:
        step_ms(optimizer, _FIRST_STEPS)
    return both


def step_ms(optimizer: Optimizer, steps: int) -> float:
    started = time.perf_counter()
    for _ in range(steps):
        optimizer.step()
    return 1000 * (time.perf_counter() - started) / steps


def added_operations(replicas: int) -> int:
    counts = []
    for optimizer in plain_and_compressed(replicas):
        with Dispatched() as dispatched:
            optimizer.step()
        counts.append(dispatched.count)
    return counts[1] - counts[0]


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
