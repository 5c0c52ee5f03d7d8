"""The two models of the race, with their data, their optimizers and their scores."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from benchmarks.language import adamw, draw_sequences, read_text, small_transformer
from gsbp_ray.training.precision import uses_bf16
from gsbp_ray.workloads.models.resnet_mini import ResNetMini

Split = Literal["validation", "test"]
Batch = tuple[Tensor, ...]

_CLASSES, _VALIDATION_IMAGES, _BATCH_NORM_BATCHES = 10, 5000, 10


class Workload(ABC):
    """One rank's part. `folder` holds the data."""

    steps: int  # of the run that methods are tuned on, and whose dense result is the target
    # Every search starts from these, which a first search for dense found.
    rate: float
    momentum: float
    score: str  # what the race is decided by

    @abstractmethod
    def __init__(self, folder: Path) -> None: ...

    @abstractmethod
    def model(self) -> nn.Module: ...

    @abstractmethod
    def optimizer(self, model: nn.Module, lr: float, momentum: float) -> torch.optim.Optimizer: ...

    @abstractmethod
    def batches(self, seed: int) -> Iterator[Batch]: ...

    @abstractmethod
    def backward(self, model: nn.Module, batch: Batch) -> None: ...

    @abstractmethod
    def evaluate(self, model: nn.Module, split: Split) -> dict[str, float]:
        """All ranks call it, with the same weights."""


def _own_part(tensor: Tensor) -> Tensor:
    return tensor.tensor_split(dist.get_world_size())[dist.get_rank()]


def _mean_over_ranks(total: Tensor, count: int) -> float:
    dist.all_reduce(total)
    return round(float(total) / count, 4)


class Text(Workload):
    steps, rate, momentum, score, batch_size = 800, 0.00849, 0.8, "loss", 32

    def __init__(self, folder: Path) -> None:
        self._text, self._held_out = read_text(str(folder))

    def model(self) -> nn.Module:
        return small_transformer()

    def optimizer(self, model: nn.Module, lr: float, momentum: float) -> torch.optim.Optimizer:
        return adamw(model.parameters(), lr, momentum)

    def batches(self, seed: int) -> Iterator[Batch]:
        order = torch.Generator().manual_seed(seed)
        rank, ranks = dist.get_rank(), dist.get_world_size()
        while True:
            yield (draw_sequences(self._text, self.batch_size, order, rank, ranks),)

    def backward(self, model: nn.Module, batch: Batch) -> None:
        model(*batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1, foreach=True)

    def evaluate(self, model: nn.Module, split: Split) -> dict[str, float]:
        sequences = self._held_out[split]
        losses = [model(part) * len(part) for part in _own_part(sequences).split(128)]
        return {"loss": _mean_over_ranks(torch.stack(losses).sum(), len(sequences))}


class Images(Workload):
    steps, rate, momentum, score, batch_size = 800, 0.141, 0.9, "accuracy", 64

    def __init__(self, folder: Path) -> None:
        decoded = torch.load(decoded_images(folder), mmap=True)
        order = torch.randperm(len(decoded["train"][1]), generator=torch.Generator().manual_seed(0))
        validation, self._training = order[:_VALIDATION_IMAGES], order[_VALIDATION_IMAGES:]
        self._images, self._labels = decoded["train"]
        held_out = self._images[validation], self._labels[validation]
        self._held_out = {"validation": held_out, "test": decoded["test"]}
        self._bf16 = uses_bf16("auto", torch.device("cpu"))

    def model(self) -> nn.Module:
        return ResNetMini(_CLASSES).to(memory_format=torch.channels_last)

    def optimizer(self, model: nn.Module, lr: float, momentum: float) -> torch.optim.Optimizer:
        return torch.optim.SGD(
            model.parameters(), lr, momentum, weight_decay=5e-4, nesterov=momentum > 0, fused=True
        )

    def batches(self, seed: int) -> Iterator[Batch]:
        order = torch.Generator().manual_seed(seed)
        while True:
            epoch = self._training[torch.randperm(len(self._training), generator=order)]
            for indices in epoch.split(self.batch_size)[:-1]:
                own = _own_part(indices)
                images, half = self._images[own], len(own) // 2
                images[:half] = images[:half].flip(2)
                yield images, self._labels[own]

    def backward(self, model: nn.Module, batch: Batch) -> None:
        cross_entropy(self._logits(model, batch[0]), batch[1]).backward()

    def evaluate(self, model: nn.Module, split: Split) -> dict[str, float]:
        # Every method gets batch-norm statistics of the weights that are scored.
        model.train()
        for layer in model.modules():
            if isinstance(layer, nn.BatchNorm2d):
                layer.reset_running_stats()
                layer.momentum = None
        for indices in self._training.split(self.batch_size)[:_BATCH_NORM_BATCHES]:
            self._logits(model, self._images[indices])
        model.eval()
        images, labels = map(_own_part, self._held_out[split])
        logits = torch.cat([self._logits(model, part) for part in images.split(250)])
        count = len(self._held_out[split][1])
        return {
            "loss": _mean_over_ranks(cross_entropy(logits, labels, reduction="sum"), count),
            "accuracy": _mean_over_ranks((logits.argmax(1) == labels).sum(), count),
        }

    def _logits(self, model: nn.Module, images: Tensor) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=self._bf16):
            return model(images.permute(0, 3, 1, 2).float().sub_(120).div_(64)).float()


def decoded_images(folder: Path) -> Path:
    """The file of CIFAR-10's pixels and labels. The first call writes it."""
    path = folder / "cifar10-decoded.pt"
    if not path.exists():
        from torchvision.datasets import ImageFolder  # loads slowly
        from torchvision.io import decode_image

        splits = {}
        for split in ("train", "test"):
            files, labels = zip(*ImageFolder(folder / "cifar10-jpeg" / split).samples, strict=True)
            images = torch.stack([decode_image(file, "RGB").permute(1, 2, 0) for file in files])
            splits[split] = images, torch.tensor(labels)
        torch.save(splits, path)
    return path


WORKLOADS: dict[str, type[Workload]] = {"transformer": Text, "resnet": Images}
