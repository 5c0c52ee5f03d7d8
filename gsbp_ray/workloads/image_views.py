"""How an image becomes a classifier's input, with and without augmentation."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.transforms import v2

from gsbp_ray.spec.workload import Augmentation

# ImageNet's, which torchvision's models expect.
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


@dataclass(frozen=True)
class CentreView:
    resize: int  # the shorter side, before the crop
    size: int
    interpolation: str = "bilinear"

    def __call__(self, image: Image.Image) -> Image.Image:
        if image.size == (self.size, self.size) == (self.resize, self.resize):
            return image
        mode = v2.InterpolationMode(self.interpolation)
        return v2.functional.center_crop(
            v2.functional.resize(image, [self.resize], mode), [self.size]
        )


def stack(images: Sequence[Image.Image]) -> Tensor:
    """uint8, (images, height, width, 3)."""
    return torch.from_numpy(np.stack([np.asarray(image) for image in images]))


class Normalize:
    """From `stack`'s form to a model's input, laid out channels last."""

    def __init__(self, mean: Sequence[float], std: Sequence[float], device: torch.device) -> None:
        # Once: a copy to a GPU from unpinned memory makes the host wait.
        self._mean, self._std = (255 * torch.tensor(v, device=device) for v in (mean, std))

    def __call__(self, pixels: Tensor) -> Tensor:
        return ((pixels - self._mean) / self._std).permute(0, 3, 1, 2)


def augment(pixels: Tensor, names: Sequence[Augmentation]) -> Tensor:
    """Crops and flips work on the whole batch: on tiny images a call costs more than its work."""
    images, size = pixels.permute(0, 3, 1, 2), pixels.shape[1]
    if "crop" in names:
        margin = size // 8
        corners = torch.randint(2 * margin + 1, (len(images), 2)).tolist()
        padded = zip(v2.functional.pad(images, [margin]), corners, strict=True)
        images = torch.stack([image[:, y : y + size, x : x + size] for image, (y, x) in padded])
    if "flip" in names:
        flipped = torch.rand(len(images)) < 0.5
        images[flipped] = v2.functional.horizontal_flip(images[flipped])
    if "color_jitter" in names:
        images = torch.stack(list(map(v2.ColorJitter(0.4, 0.4, 0.4), images)))
    if "trivial_augment" in names:
        images = torch.stack(list(map(v2.TrivialAugmentWide(), images)))
    if "rand_augment" in names:
        images = torch.stack(list(map(v2.RandAugment(), images)))
    return images.permute(0, 2, 3, 1).contiguous()


def mix(pixels: Tensor, labels: Tensor, mixer: v2.Transform) -> tuple[Tensor, Tensor]:
    """MixUp or CutMix. The pixels stay uint8, a quarter of the bytes to copy to a GPU."""
    images, shares = mixer(pixels.permute(0, 3, 1, 2).float(), labels)
    return images.round().to(torch.uint8).permute(0, 2, 3, 1).contiguous(), shares
