import pkgutil

import torch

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
