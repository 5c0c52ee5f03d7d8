"""The host's part in a step, which a GPU has to wait for: 160 tensors so tiny that it is all."""

import statistics
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import gsbp_ray
from benchmarks.saved import Results, Rows
from harness.ranks import run_ranks

TENSORS, VALUES, TURNS, STEPS = 160, 256, 15, 40
_FIRST_STEPS = 300  # which pass the early checks of the data


class Dispatched(TorchDispatchMode):
    """Counts torch's operations, views and messages included."""

    count = 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):  # type: ignore[no-untyped-def]
        self.count += 1
        return operation(*arguments, **keywords or {})


def measure_rank(rank: int) -> Results:
    def make() -> tuple[nn.Module, torch.optim.Optimizer]:
        model = nn.ParameterList(torch.randn(VALUES) for _ in range(TENSORS))
        for tensor in model:
            tensor.grad = torch.randn(VALUES)
        return model, torch.optim.SGD(model.parameters(), 0.001, 0.9, fused=True)

    def step_ms(optimizer: torch.optim.Optimizer, steps: int) -> float:
        started = time.thread_time()  # which leaves out the wait for the peer
        for _ in range(steps):
            optimizer.step()
        return 1000 * (time.thread_time() - started) / steps

    torch.manual_seed(0)
    (model, inner), (_, plain) = make(), make()
    both = plain, gsbp_ray.CompressedOptimizer(inner, model)
    turns = [[step_ms(each, steps) for each in both] for steps in [_FIRST_STEPS] + [STEPS] * TURNS]
    counts = []
    for optimizer in both:
        with Dispatched() as dispatched:
            optimizer.step()
        counts.append(dispatched.count)
    return {
        "plain_ms": round(statistics.median(alone for alone, _ in turns[1:]), 3),
        "added_ms": round(statistics.median(ours - alone for alone, ours in turns[1:]), 3),
        "added_operations": counts[1] - counts[0],
    }


def measure(replicas: int, _: Path) -> Results:
    return run_ranks(replicas, measure_rank)[0]


TRIALS = {str(replicas): lambda folder, n=replicas: measure(n, folder) for replicas in (2, 4)}


def table(results: Results) -> Rows:
    yield ["Replicas", "Fused SGD, ms", "Added, ms", "Added operations"]
    for replicas, row in results.items():
        times = (f"{row[key]:.2f}" for key in ("plain_ms", "added_ms"))
        yield [replicas, *times, str(row["added_operations"])]
