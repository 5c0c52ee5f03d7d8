"""Larger models on random data, for timing. Their optimizers have torch's defaults."""

from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor, nn

from benchmarks.transformer import VOCABULARY, Transformer
from benchmarks.workloads.base import Workload

_IMAGES, _CLASSES, _SEQUENCES, _CONTEXT = 32, 10, 4, 64


class RandomImages(Workload):
    rate = 0.0001

    def __init__(self, name: str, pixels: int, folder: Path) -> None:
        super().__init__(folder)
        self._name, self._shape = name, (_IMAGES, 3, pixels, pixels)

    def model(self) -> nn.Module:
        from torchvision.models import get_model  # loads slowly

        return get_model(self._name, num_classes=_CLASSES)

    def optimizer(self, model: nn.Module, lr: float, momentum: float) -> torch.optim.Optimizer:
        return torch.optim.SGD(model.parameters(), lr, momentum)

    def batches(self, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
        own = _own_generator(seed)
        while True:
            labels = torch.randint(_CLASSES, (_IMAGES,), generator=own)
            yield torch.randn(self._shape, generator=own), labels

    def backward(self, model: nn.Module, batch: tuple[Tensor, Tensor]) -> None:
        nn.functional.cross_entropy(model(batch[0]), batch[1]).backward()


class RandomText(Workload):
    """25 M parameters."""

    rate = 0.0001

    def model(self) -> nn.Module:
        return Transformer(layers=8, width=512, heads=8, context=_CONTEXT)

    def optimizer(self, model: nn.Module, lr: float, momentum: float) -> torch.optim.Optimizer:
        return torch.optim.AdamW(model.parameters(), lr, (momentum, 0.999))

    def batches(self, seed: int) -> Iterator[Tensor]:
        own = _own_generator(seed)
        while True:
            yield torch.randint(VOCABULARY, (_SEQUENCES, _CONTEXT + 1), generator=own)

    def backward(self, model: nn.Module, batch: Tensor) -> None:
        model(batch).backward()


def _own_generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed * dist.get_world_size() + dist.get_rank())
