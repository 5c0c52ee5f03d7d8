"""`resnet-mini` on CIFAR-10."""

from collections.abc import Iterator
from pathlib import Path

import torch
from filelock import FileLock
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from benchmarks.workloads.base import ScoredWorkload, Split, mean_over_ranks, own_part
from gsbp_ray.workloads.models.resnet_mini import ResNetMini

Batch = tuple[Tensor, Tensor]

_CLASSES, _VALIDATION_IMAGES, _BATCH_NORM_BATCHES = 10, 5000, 10


class Images(ScoredWorkload):
    steps, rate, momentum, score, batch_size = 800, 0.141, 0.9, "accuracy", 64
    may_use_bf16 = True

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        decoded = _decoded_images(folder)
        order = torch.randperm(len(decoded["train"][1]), generator=torch.Generator().manual_seed(0))
        validation, self._training = order[:_VALIDATION_IMAGES], order[_VALIDATION_IMAGES:]
        self._images, self._labels = decoded["train"]
        held_out = self._images[validation], self._labels[validation]
        self._held_out = {"validation": held_out, "test": decoded["test"]}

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
                own = own_part(indices)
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
        images, labels = map(own_part, self._held_out[split])
        logits = torch.cat([self._logits(model, part) for part in images.split(250)])
        model.train()
        count = len(self._held_out[split][1])
        return {
            "loss": mean_over_ranks(cross_entropy(logits, labels, reduction="sum"), count),
            "accuracy": mean_over_ranks((logits.argmax(1) == labels).sum(), count),
        }

    def _logits(self, model: nn.Module, images: Tensor) -> Tensor:
        with self.autocast():
            return model(images.permute(0, 3, 1, 2).float().sub_(120).div_(64)).float()


class ImagesInFp32(Images):
    may_use_bf16 = False


def _decoded_images(folder: Path) -> dict[str, Batch]:
    """Each split's pixels and labels. The first call writes them to `folder`."""
    path = folder / "cifar10-decoded.pt"
    with FileLock(f"{path}.lock"):
        if not path.exists():
            torch.save({s: _decode(folder / "cifar10-jpeg" / s) for s in ("train", "test")}, path)
    return torch.load(path, mmap=True)


def _decode(split: Path) -> Batch:
    from torchvision.datasets import ImageFolder  # loads slowly
    from torchvision.io import decode_image

    files, labels = zip(*ImageFolder(split).samples, strict=True)
    images = torch.stack([decode_image(file, "RGB").permute(1, 2, 0) for file in files])
    return images, torch.tensor(labels)
