"""Classification: how a batch is prepared, and how a model's answers are scored."""

import json
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torchvision.transforms import v2

from gsbp_ray.errors import SetupError
from gsbp_ray.records.split_record import EarlierData
from gsbp_ray.transport.channel import Channel
from gsbp_ray.workloads import image_views
from gsbp_ray.workloads.data.decoded import decode_once
from gsbp_ray.workloads.data.samples import Samples
from gsbp_ray.workloads.factories import call_factory
from gsbp_ray.workloads.image_task import ImageTask
from gsbp_ray.workloads.image_views import CentreView
from gsbp_ray.workloads.models.preprocessing import preprocessing_of
from gsbp_ray.workloads.task import Evaluation, evaluating

AUXILIARY_WEIGHT = 0.3
# At their own 8 x 8, most weights of a CNN get no gradient, which would flatter any compressor.
DIGITS_SIZE = 16
TOP = 5

Batch = tuple[Tensor, Tensor]
Reader = Callable[[Tensor], Batch]


class Classification(ImageTask):
    def _open(self, earlier: EarlierData | None) -> None:
        super()._open(earlier)
        spec, device, roots = self.spec, self.device, self.roots
        self._augmentations = spec.data.augmentations
        self._expected = expected = preprocessing_of(spec.model, roots)
        self._normalize = image_views.Normalize(expected.mean, expected.std, device)
        alphas = {v2.MixUp: spec.training.mixup, v2.CutMix: spec.training.cutmix}
        classes = len(self.data.classes)
        self._mixers = [kind(alpha=a, num_classes=classes) for kind, a in alphas.items() if a]

        self._view: CentreView | None = None
        if isinstance(first := self.data.train[0][0], Image.Image):
            self.image_size = size = self._choose_size(first)
            crops = "resized_crop" in self._augmentations or expected.always_crops
            resize = int(size / expected.centre_share + 0.5 * (not expected.always_crops))
            self._view = CentreView(resize if crops else size, size, expected.interpolation)
        elif self._augmentations or spec.data.image_size or self._mixers:
            raise SetupError(
                f"{spec.data.name} gives tensors, which are used as they are: leave out "
                "data.augment, data.image_size, mixup and cutmix, or give PIL images"
            )

    def prepare(self) -> None:
        training, train, view = self.spec.training, self.data.train, self._view
        self._criterion: Any = partial(cross_entropy, label_smoothing=training.label_smoothing)
        if training.loss:
            self._criterion = call_factory("training.loss", training.loss)
            if isinstance(self._criterion, nn.Module):
                self._criterion.to(self.device)
        validation = self.data.validation
        self._read_validation = _kept(validation, view) if view else _as_given(validation)
        if view and "resized_crop" in self._augmentations:
            mode = v2.InterpolationMode(view.interpolation)
            self._read_train = _streamed(train, v2.RandomResizedCrop(view.size, interpolation=mode))
        else:
            self._read_train = _kept(train, view) if view else _as_given(train)

    def build_model(self) -> nn.Module:
        model, batch = super().build_model(), self.validation_batch(torch.arange(1))
        name, classes = self.spec.model.name, len(self.data.classes)
        try:
            with evaluating(model):
                shape = list(self.outputs(model, batch).shape)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, AssertionError, ValueError) as error:
            given = list(self._inputs(batch).shape[1:])
            raise SetupError(f"{name} cannot take inputs of the shape {given}: {error}") from error
        if shape != [1, classes]:
            raise SetupError(f"expected {name} to give [1, {classes}] for one sample; got {shape}")
        return model

    def training_batch(self, positions: Tensor) -> Batch:
        inputs, labels = self._read_train(positions)
        if self._augmentations:
            inputs = image_views.augment(inputs, self._augmentations)
        if self._mixers:
            return image_views.mix(inputs, labels, v2.RandomChoice(self._mixers))
        return inputs, labels

    def validation_batch(self, positions: Tensor) -> Batch:
        return self._read_validation(positions)

    def outputs(self, model: nn.Module, batch: Batch) -> Any:
        return model(self._inputs(batch))

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        outputs, labels = self.outputs(model, batch), batch[1].to(self.device, non_blocking=True)
        main, *auxiliary = outputs if isinstance(outputs, tuple) else (outputs,)
        loss = self._criterion(main, labels)
        for logits in auxiliary:
            if logits is not None:
                loss = loss + AUXILIARY_WEIGHT * self._criterion(logits, labels)
        return loss

    def score(self, model: nn.Module, batches: Iterable[Batch], channel: Channel) -> Evaluation:
        totals = torch.zeros(4, dtype=torch.float64, device=channel.device)
        top = min(TOP, len(self.data.classes))
        for batch in batches:
            logits = self.outputs(model, batch).float()
            labels = batch[1].to(self.device, non_blocking=True)
            totals[0] += len(labels)
            totals[1] += (logits.argmax(1) == labels).sum()
            totals[2] += (logits.topk(top).indices == labels[:, None]).sum()
            totals[3] += cross_entropy(logits, labels, reduction="sum")
        samples, *sums = channel.all_reduce(totals).tolist()
        names = "accuracy", "top5", "eval_loss"
        scores = {name: total / samples for name, total in zip(names, sums, strict=True)}
        if top == len(self.data.classes):
            del scores["top5"]  # it could only be 100%
        return Evaluation(round(samples), scores)

    def model_metadata(self) -> dict[str, str]:
        if self._view is None:
            return super().model_metadata()
        return super().model_metadata() | {
            "resize": str(self._view.resize),
            "image_size": str(self._view.size),
            "interpolation": self._view.interpolation,
            "mean": json.dumps(self._expected.mean),
            "std": json.dumps(self._expected.std),
        }

    def _inputs(self, batch: Batch) -> Tensor:
        inputs = batch[0].to(self.device, non_blocking=True)
        if self._view is None:
            return inputs
        inputs = self._normalize(inputs)
        return inputs if self.takes_channels_last() else inputs.contiguous()

    def _choose_size(self, first: Image.Image) -> int:
        model, data = self.spec.model, self.spec.data
        smallest, designed_for = self._expected.smallest, self._expected.size
        if data.image_size and data.image_size < smallest:
            raise SetupError(
                f"data.image_size: {model.name} needs images of at least {smallest} pixels, "
                f"not {data.image_size}"
            )
        if self._expected.prefers_size:
            return data.image_size or designed_for
        own = DIGITS_SIZE if data.name == "digits" else min(first.size)
        return data.image_size or max(min(own, designed_for), smallest)


def _kept(samples: Samples, view: CentreView) -> Reader:
    decoded = decode_once(
        samples, view, view.size, f"{view.resize}-{view.size}-{view.interpolation}"
    )
    if decoded is None:
        return _streamed(samples, view)

    def read(positions: Tensor) -> Batch:
        rows = positions.numpy()
        return torch.from_numpy(decoded.pixels[rows]), torch.from_numpy(decoded.labels[rows])

    return read


def _streamed(samples: Samples, view: Callable[[Image.Image], Image.Image]) -> Reader:
    def read(positions: Tensor) -> Batch:
        chosen = (samples[position] for position in positions.tolist())
        images, labels = zip(*((view(image), label) for image, label in chosen), strict=True)
        return image_views.stack(images), torch.tensor(labels)

    return read


def _as_given(samples: Samples) -> Reader:
    def read(positions: Tensor) -> Batch:
        inputs, labels = zip(*(samples[position] for position in positions.tolist()), strict=True)
        return torch.stack(inputs), torch.tensor(labels)

    return read
