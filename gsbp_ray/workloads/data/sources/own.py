"""A user's own data sets, from package.module:factory."""

from typing import Any

import torch
from PIL import Image

from gsbp_ray.errors import SetupError
from gsbp_ray.spec.data_roots import DataRoots, locate
from gsbp_ray.spec.tasks import TaskName
from gsbp_ray.spec.workload import DataSpec
from gsbp_ray.workloads.data.boxes import Boxes
from gsbp_ray.workloads.data.decoding import as_rgb
from gsbp_ray.workloads.data.samples import Sample, Source
from gsbp_ray.workloads.factories import call_factory, find_factory, with_truths


class OwnSamples:
    def __init__(self, dataset: Any, task: TaskName) -> None:
        self._dataset, self._task = dataset, task

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Sample:
        inputs, target = self._dataset[index]
        inputs = as_rgb(inputs) if isinstance(inputs, Image.Image) else torch.as_tensor(inputs)
        if self._task == "classification":
            return inputs, int(target)
        labels = torch.as_tensor(target["labels"]).long()
        corners = torch.as_tensor(target["boxes"]).float().reshape(-1, 4)
        ignored = torch.as_tensor(target.get("iscrowd", torch.zeros_like(labels))).bool()
        return inputs, Boxes(corners, labels, ignored)

    def labels(self) -> None:
        return None

    def fingerprint(self) -> None:
        return None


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
    classes = getattr(datasets[0], "classes", None) or _count_classes(train, task)
    return Source(train, validation[0] if validation else None, list(map(str, classes)))


def _count_classes(samples: OwnSamples, task: TaskName) -> range:
    targets = (samples[index][1] for index in range(len(samples)))
    if task == "classification":
        return range(max(targets, default=-1) + 1)
    return range(1, max((n for boxes in targets for n in boxes.labels.tolist()), default=0) + 1)
