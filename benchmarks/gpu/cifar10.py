"""An image folder of CIFAR-10 in a device's memory, with the usual crops and flips."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from PIL import Image
from torch import Tensor
from torch.nn.functional import pad

_MARGIN = 4


class Images(NamedTuple):
    pixels: Tensor  # bytes, by image, row, column and colour
    labels: Tensor

    def inputs(self) -> Tensor:
        return (self.pixels.permute(0, 3, 1, 2) - 120.0) / 64


def read_split(folder: Path, device: torch.device) -> Images:
    """All ranks call it, and each decodes a share."""
    classes = sorted(path for path in folder.iterdir() if path.is_dir())
    files = [(file, label) for label, path in enumerate(classes) for file in sorted(path.iterdir())]
    paths, labels = zip(*files[dist.get_rank() :: dist.get_world_size()], strict=True)
    own = np.stack([np.asarray(Image.open(path).convert("RGB")) for path in paths]), labels
    dist.all_gather_object(shares := [own] * dist.get_world_size(), own)
    columns = zip(*shares, strict=True)
    return Images(*(torch.from_numpy(np.concatenate(column)).to(device) for column in columns))


def augmented_batches(images: Images, size: int, epochs: int) -> Iterator[Images]:
    """The same ones in every call, on any rank."""
    (count, side, *_), device = images.pixels.shape, images.pixels.device
    padded = pad(images.pixels, (0, 0, *[_MARGIN] * 4), value=120)
    generator, places = torch.Generator().manual_seed(0), torch.arange(side)
    for _ in range(epochs):
        order = torch.randperm(count, generator=generator)
        rows, columns = places + torch.randint(2 * _MARGIN + 1, (2, count, 1), generator=generator)
        columns = columns.where(torch.rand(count, 1, generator=generator) < 0.5, columns.flip(1))
        order, rows, columns = (index.to(device) for index in (order, rows, columns))
        pixels = padded[order[:, None, None], rows[:, :, None], columns[:, None]]
        labels = images.labels[order]
        for start in range(0, count - size + 1, size):
            yield Images(pixels[start : start + size], labels[start : start + size])
