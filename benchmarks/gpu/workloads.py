"""The models whose step is timed, each with its optimizer and one batch of random data."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from benchmarks.gpu.resnet import resnet50
from benchmarks.transformer import Transformer


class Workload(NamedTuple):
    model: nn.Module
    optimizer: torch.optim.Optimizer
    loss: Callable[[], Tensor]


# Each takes the weights' type, and makes its tensors on torch's default device.
MakeWorkload = Callable[[torch.dtype], Workload]


def _images(dtype: torch.dtype, width: int, count: int, pixels: int) -> Workload:
    model = resnet50(1000, width).to(dtype, memory_format=torch.channels_last)
    images = torch.randn(count, 3, pixels, pixels).to(dtype, memory_format=torch.channels_last)
    labels = torch.randint(1000, (count,))
    sgd = torch.optim.SGD(model.parameters(), 0.001, momentum=0.9, weight_decay=1e-4)
    return Workload(model, sgd, lambda: cross_entropy(model(images), labels))


def _text(
    dtype: torch.dtype, layers: int, width: int, vocabulary: int, context: int = 1024
) -> Workload:
    model = Transformer(layers, width, width // 64, context, vocabulary).to(dtype)
    model.head[-1].weight = model.tokens.weight  # tied, as in GPT-2
    sequences = torch.randint(vocabulary, (8, context + 1))
    adamw = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    return Workload(model, adamw, partial(model, sequences))


WORKLOADS: dict[str, MakeWorkload] = {
    "ResNet-50": partial(_images, width=64, count=128, pixels=224),
    "GPT-2": partial(_text, layers=12, width=768, vocabulary=50257),
    "Transformer of 1.1B": partial(_text, layers=20, width=2048, vocabulary=32000),
}
TINY_WORKLOADS: dict[str, MakeWorkload] = {
    "ResNet-50": partial(_images, width=2, count=4, pixels=32),
    **dict.fromkeys([*WORKLOADS][1:], partial(_text, layers=1, width=64, vocabulary=64, context=8)),
}
