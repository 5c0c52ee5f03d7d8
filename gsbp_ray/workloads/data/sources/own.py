"""A user's own data sets, from package.module:factory."""

import reprlib
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torchvision.datasets import VisionDataset

from gsbp_ray.errors import SetupError
from gsbp_ray.spec.data_roots import DataRoots, locate
from gsbp_ray.spec.tasks import TaskName
from gsbp_ray.spec.workload import DataSpec
from gsbp_ray.workloads.data.boxes import Boxes
from gsbp_ray.workloads.data.decoding import as_rgb
from gsbp_ray.workloads.data.samples import Labels, Sample, Source
from gsbp_ray.workloads.factories import call_factory, find_factory, with_truths


class OwnSamples:
    def __init__(self, dataset: Any, task: TaskName) -> None:
        self._dataset, self._task = dataset, task
        self._labels: Labels | None = None

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Sample:
        inputs, target = self._dataset[index]
        inputs = as_rgb(inputs) if isinstance(inputs, Image.Image) else torch.as_tensor(inputs)
        if self._task == "classification":
            return inputs, int(_class_numbers(target, index, is_one=True))
        labels = _class_numbers(target["labels"], index, is_one=False)
        corners = torch.as_tensor(target["boxes"]).float().reshape(-1, 4)
        ignored = torch.as_tensor(target.get("iscrowd", torch.zeros_like(labels))).bool()
        return inputs, Boxes(corners, labels, ignored)

    def labels(self) -> Labels | None:
        return self._labels

    def read_labels(self) -> Labels:
        self._labels = self._find_labels()
        return self._labels

    def _find_labels(self) -> Labels:
        dataset = self._dataset
        if self._task != "classification":
            each = [self[index][1].labels.numpy() - 1 for index in range(len(self))]
            owners = np.repeat(np.arange(len(self)), list(map(len, each)))
            classes = np.concatenate([np.zeros(0, int), *each])
            return Labels(owners[classes >= 0], classes[classes >= 0])
        # torchvision's data sets list them, which saves decoding every image.
        are_final = isinstance(dataset, VisionDataset) and not dataset.target_transform
        if are_final and len(getattr(dataset, "targets", ())) == len(self):
            return Labels.one_each(_class_numbers(dataset.targets, 0, is_one=False).numpy())
        return Labels.one_each(np.array([self[index][1] for index in range(len(self))], int))

    def contents(self) -> None:
        return None

    def name(self, index: int) -> str:
        return f"sample {index}"

    def fingerprint(self) -> None:
        return None


def _class_numbers(target: Any, index: int, is_one: bool) -> Tensor:
    with suppress(TypeError, ValueError, RuntimeError):
        numbers = torch.as_tensor(int(target) if isinstance(target, str) else target)
        if (numbers.long().abs() == numbers).all() and (numbers.numel() == 1 or not is_one):
            return numbers.long()
    raise SetupError(
        f"data.name: a class is a whole number from 0 up, and sample {index} has the target "
        f"{reprlib.repr(target)}. Regression and soft labels are not supported."
    )


def open_own(spec: DataSpec, task: TaskName, roots: DataRoots) -> Source:
    path = {"path": str(locate("data.path", spec.path, roots))} if spec.path else {}
    options = with_truths(find_factory("data.name", spec.name), spec.options)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)  # a random split must be the same on all workers
        made = call_factory("data.name", spec.name, **(options | path))
    datasets = list(made) if isinstance(made, tuple) else [made]
    indexable = all(hasattr(d, "__len__") and hasattr(d, "__getitem__") for d in datasets)
    if len(datasets) not in (1, 2) or not indexable:
        raise SetupError(
            f"data.name: expected {spec.name} to return a data set with a length, or a tuple of "
            f"one to train on and one to validate on; it returned a {type(made).__name__}"
        )
    train, *validation = (OwnSamples(dataset, task) for dataset in datasets)
    classes = getattr(datasets[0], "classes", None)
    if not (classes and validation):  # they give the classes, and a stratified split
        count, first = (
            train.read_labels().classes.max(initial=-1) + 1,
            int(task != "classification"),
        )
        classes = classes or range(first, first + count)
    return Source(train, validation[0] if validation else None, list(map(str, classes)))
