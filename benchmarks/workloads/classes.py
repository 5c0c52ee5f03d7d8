"""A small MLP on generated classes, which can be divided among replicas or sites."""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor, nn

from benchmarks.workloads.base import Split, Workload

Samples = tuple[Tensor, Tensor]  # inputs and labels
INPUTS, TEST_SAMPLES = 32, 8000


class Classes(Workload):
    """`model` draws the task too, so one seed gives both. The score is on all classes."""

    _test: Samples

    def __init__(self, optimizer: str, part: int, parts: int, batch_size: int = 64) -> None:
        self._optimizer, self._part, self._parts = optimizer, part, parts
        self.batch_size = batch_size

    def optimizer(self, model: nn.Module, lr: float, momentum: float) -> torch.optim.Optimizer:
        if self._optimizer == "SGD":
            return torch.optim.SGD(model.parameters(), lr, momentum, fused=True)
        return torch.optim.AdamW(model.parameters(), lr, (momentum, 0.999), fused=True)

    def backward(self, model: nn.Module, batch: Samples) -> None:
        nn.functional.cross_entropy(model(batch[0]), batch[1]).backward()

    def evaluate(self, model: nn.Module, split: Split) -> dict[str, float]:
        inputs, labels = self._test
        return {
            "percent": round(100 * float((model(inputs).argmax(1) == labels).float().mean()), 4)
        }


class LinearClasses(Classes):
    """The labels come from a random linear map."""

    classes, schedule = 10, {"schedule": "constant", "warmup_fraction": 0}

    def model(self) -> nn.Module:
        teacher = torch.randn(INPUTS, self.classes)
        test, inputs = torch.randn(TEST_SAMPLES, INPUTS), torch.randn(10**5, INPUTS)
        self._test, labels = (test, (test @ teacher).argmax(1)), (inputs @ teacher).argmax(1)
        is_own = labels * self._parts // self.classes == self._part
        self._own = inputs[is_own], labels[is_own]
        return _mlp(INPUTS, 256, 128, self.classes)

    def batches(self, seed: int) -> Iterator[Samples]:
        inputs, labels = self._own
        while True:
            rows = torch.randint(len(inputs), (self.batch_size,))
            yield inputs[rows], labels[rows]


class Clouds(Classes):
    """Each class is four clouds of points."""

    classes, schedule = 12, {"schedule": "cosine", "warmup_fraction": 0}

    def model(self) -> nn.Module:
        self._centres = 0.75 * torch.randn(self.classes, 4, INPUTS)
        self._test = self._draw(TEST_SAMPLES, torch.arange(self.classes))
        return _mlp(INPUTS, 192, 192, self.classes)

    def batches(self, seed: int) -> Iterator[Samples]:
        torch.manual_seed(100 * seed + self._part)
        own = torch.arange(self.classes).chunk(self._parts)[self._part]
        while True:
            yield self._draw(self.batch_size, own)

    def _draw(self, count: int, classes: Tensor) -> Samples:
        labels = classes[torch.randint(len(classes), (count,))]
        centres = self._centres[labels, torch.randint(4, (count,))]
        return centres + torch.randn(count, INPUTS), labels


def _mlp(*widths: int) -> nn.Module:
    layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers[:-1])
