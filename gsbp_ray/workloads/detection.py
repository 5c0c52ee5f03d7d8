"""Object detection, with models that follow torchvision's calling convention."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torchvision import tv_tensors
from torchvision.transforms import v2

from gsbp_ray.errors import SetupError
from gsbp_ray.records.split_record import EarlierData
from gsbp_ray.transport.channel import Channel
from gsbp_ray.workloads.coco_score import coco_score
from gsbp_ray.workloads.data.boxes import Boxes
from gsbp_ray.workloads.image_task import ImageTask
from gsbp_ray.workloads.models.box_precision import keep_boxes_in_fp32
from gsbp_ray.workloads.task import Evaluation

Batch = list[tuple[Tensor, Any]]
_AUGMENTATIONS = {
    "color_jitter": [v2.RandomPhotometricDistort()],
    "crop": [v2.RandomIoUCrop(), v2.SanitizeBoundingBoxes()],
    "flip": [v2.RandomHorizontalFlip()],
}


class Detection(ImageTask):
    """The detector resizes and normalises for itself."""

    background_outputs, has_fixed_shapes = 1, False

    def _open(self, earlier: EarlierData | None) -> None:
        super()._open(earlier)
        spec = self.spec
        self.image_size = spec.data.image_size
        chosen = [name for name in _AUGMENTATIONS if name in spec.data.augmentations]
        self._transforms = [transform for name in chosen for transform in _AUGMENTATIONS[name]]
        if spec.model.name.startswith("ssdlite") and spec.training.batch_size == 1:
            raise SetupError("training.batch_size: SSDlite's last batch norm needs two images")
        if (labels := self.data.train.labels()) and not len(labels.classes):
            raise SetupError("data: the training images hold no box with any area")

    def build_model(self) -> nn.Module:
        keep_boxes_in_fp32(model := super().build_model())
        return model

    def training_batch(self, positions: Tensor) -> Batch:
        return [self._augmented(*self.data.train[position]) for position in positions.tolist()]

    def validation_batch(self, positions: Tensor) -> Batch:
        samples = ((p, *self.data.validation[p]) for p in positions.tolist())
        return [(_as_tensor(image), (position, boxes)) for position, image, boxes in samples]

    def outputs(self, model: nn.Module, batch: Batch) -> Any:
        return model(self._images(batch))

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        targets = [
            {k: v.to(self.device, non_blocking=True) for k, v in target.items()}
            for _, target in batch
        ]
        return torch.stack(list(model(self._images(batch), targets).values())).sum()

    def score(self, model: nn.Module, batches: Iterable[Batch], channel: Channel) -> Evaluation:
        samples, truths, answers = 0, [], []
        for batch in batches:
            samples += len(batch)
            for (_, (image, boxes)), found in zip(batch, self.outputs(model, batch), strict=True):
                truths.append(_rows(image, boxes.corners, boxes.labels, boxes.ignored))
                answers.append(_rows(image, found["boxes"], found["labels"], found["scores"]))
        samples = int(channel.all_reduce(torch.tensor([samples], device=channel.device)))
        everything = _gather(truths, channel), _gather(answers, channel)
        scores = coco_score(*everything) if channel.rank == 0 else (0, 0)
        shared = channel.broadcast(torch.tensor(scores, dtype=torch.float64, device=channel.device))
        return Evaluation(samples, {"map": float(shared[0]), "ap50": float(shared[1])})

    def _images(self, batch: Batch) -> list[Tensor]:
        images = (image.to(self.device, non_blocking=True) for image, _ in batch)
        return [v2.functional.to_dtype(image, torch.float32, scale=True) for image in images]

    def _augmented(self, image: Any, boxes: Boxes) -> tuple[Tensor, dict[str, Tensor]]:
        pixels, kept = tv_tensors.Image(_as_tensor(image)), ~boxes.ignored
        corners = tv_tensors.BoundingBoxes(
            boxes.corners[kept], format="XYXY", canvas_size=pixels.shape[-2:]
        )
        target = {"boxes": corners, "labels": boxes.labels[kept]}
        for transform in self._transforms:
            pixels, target = transform(pixels, target)
        return pixels.as_subclass(Tensor), {k: v.as_subclass(Tensor) for k, v in target.items()}


def _as_tensor(image: Any) -> Tensor:
    return v2.functional.to_image(image).as_subclass(Tensor)


def _rows(image: int, corners: Tensor, labels: Tensor, last: Tensor) -> Tensor:
    columns = torch.full_like(labels, image), corners, labels, last
    return torch.column_stack([column.cpu().float() for column in columns])


def _gather(parts: list[Tensor], channel: Channel) -> Tensor:
    rows = torch.cat([torch.empty(0, 7), *parts]).to(channel.device)
    counts = channel.all_gather(torch.tensor([len(rows)], device=channel.device)).flatten().tolist()
    padded = channel.all_gather(nn.functional.pad(rows, (0, 0, 0, max(counts) + 1 - len(rows))))
    return torch.cat([own[:count] for own, count in zip(padded, counts, strict=True)]).cpu()
