import pkgutil
from collections.abc import Callable
from functools import partial

import torch

from gsbp_ray.errors import SetupError
from gsbp_ray.records.split_record import EarlierData
from gsbp_ray.spec.data_roots import DataRoots
from gsbp_ray.spec.job import JobSpec
from gsbp_ray.spec.tasks import TASKS
from gsbp_ray.workloads.task import Task

# Imported at once, so that a process that workers are forked from has them.
_CLASSES = {
    name: pkgutil.resolve_name(task.implementation)
    for name, task in TASKS.items()
    if task.implementation
}


def find_task(
    spec: JobSpec, device: torch.device, roots: DataRoots = None, earlier: EarlierData | None = None
) -> Task:
    """It knows its data, but makes no batches yet."""
    assert spec.task
    return _CLASSES[spec.task](spec, device, roots, earlier)


def open_task(
    spec: JobSpec, device: torch.device, roots: DataRoots = None, earlier: EarlierData | None = None
) -> Task:
    task = find_task(spec, device, roots, earlier)
    task.prepare()
    return task


def reopener(task: Task) -> Callable[[], Task]:
    """What opens the task again in another process, on the CPU and with the same split."""
    earlier = EarlierData(task.data.record, None)
    return partial(_reopen, task.spec, task.roots, earlier, _outline(task))


def _reopen(spec: JobSpec, roots: DataRoots, earlier: EarlierData, outline: str) -> Task:
    task = open_task(spec, torch.device("cpu"), roots, earlier)
    if (found := _outline(task)) != outline:
        raise SetupError(f"data: the worker found {outline}, and its loaders then found {found}")
    return task


def _outline(task: Task) -> str:
    return task.describe_data() + (f" ({task.data.changes})" if task.data.changes else "")
