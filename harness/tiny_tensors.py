"""160 tensors so tiny that a step is all the host's work, beside mirrored peers."""

import time

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils._python_dispatch import TorchDispatchMode

import gsbp_ray
from harness.echo import EchoTransport

TENSORS, VALUES = 160, 256
_FIRST_STEPS = 70  # which pass the early checks of the data


class Dispatched(TorchDispatchMode):
    """Counts torch's operations, views included."""

    count = 0

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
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
