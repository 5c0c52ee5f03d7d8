"""Larger models on random data, for timing. Their optimizers have torch's defaults."""

from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn

from benchmarks.transformer import VOCABULARY, Transformer
from benchmarks.workloads.base import Workload, own_part
from gsbp_ray.compression.gsbp import data_check

_IMAGES, _CLASSES, _SEQUENCES, _CONTEXT = 32, 10, 4, 64


class RandomData(Workload):
    """Where the data `differ`, each rank has classes of its own."""

    rate = 0.0001

    def __init__(self, folder: Path, differ: bool = False) -> None:
        super().__init__(folder)
        self._differ = differ
        if differ:  # a deep model shows that only after more steps than a timing has
            data_check.LEAST_CORRELATION = -1

    def draw_labels(self, count: int, shape: tuple[int, ...], own: torch.Generator) -> Tensor:
        labels = own_part(torch.arange(count)) if self._differ else torch.arange(count)
        return labels[torch.randint(len(labels), shape, generator=own)]


class RandomImages(RandomData):
    """A model of torchvision's, with SGD."""

    def __init__(self, name: str, pixels: int, folder: Path, differ: bool = False) -> None:
        super().__init__(folder, differ)
        self._name, self._shape = name, (_IMAGES, 3, pixels, pixels)

    def model(self) -> nn.Module:
        from torchvision.models import get_model  # loads slowly

        return get_model(self._name, num_classes=_CLASSES)

    def optimizer(self, model: nn.Module, lr: float, momentum: float) -> torch.optim.Optimizer:
        return torch.optim.SGD(model.parameters(), lr, momentum)

    def batches(self, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
        own = _own_generator(seed)
        patterns = torch.randn(_CLASSES, *self._shape[1:], generator=own) * self._differ
        while True:
            labels = self.draw_labels(_CLASSES, (_IMAGES,), own)
            yield patterns[labels] + torch.randn(self._shape, generator=own), labels

    def backward(self, model: nn.Module, batch: tuple[Tensor, Tensor]) -> None:
        nn.functional.cross_entropy(model(batch[0]), batch[1]).backward()


class RandomText(RandomData):
    """A transformer of 25 M parameters, with AdamW."""

    def model(self) -> nn.Module:
        return Transformer(layers=8, width=512, heads=8, context=_CONTEXT)

    def optimizer(self, model: nn.Module, lr: float, momentum: float) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), lr, (momentum, 0.999))

    def batches(self, seed: int) -> Iterator[Tensor]:
        own = _own_generator(seed)
        while True:
            yield self.draw_labels(VOCABULARY, (_SEQUENCES, _CONTEXT + 1), own)

    def backward(self, model: nn.Module, batch: Tensor) -> None:
        model(batch).backward()


def _own_generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed * dist.get_world_size() + dist.get_rank())
