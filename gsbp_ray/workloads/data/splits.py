"""From a spec to its training and validation samples."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from gsbp_ray.errors import SetupError
from gsbp_ray.spec.data_roots import DataRoots
from gsbp_ray.spec.tasks import TaskName
from gsbp_ray.spec.workload import DataSpec
from gsbp_ray.workloads.data.decoded import map_on_all_cores
from gsbp_ray.workloads.data.decoding import UnreadableImageError
from gsbp_ray.workloads.data.findings import Findings
from gsbp_ray.workloads.data.node_cache import made_once
from gsbp_ray.workloads.data.samples import Samples, Source, Subset
from gsbp_ray.workloads.data.sources import open_source

SPLIT_SEED = 0  # not the job's seed: runs that are compared must be scored on the same images


@dataclass(frozen=True)
class DataSet:
    train: Samples
    validation: Samples
    classes: list[str]
    findings: Findings


def open_data(spec: DataSpec, task: TaskName, roots: DataRoots = None) -> DataSet:
    findings = Findings()
    source = open_source(spec, task, roots, findings)
    return split_source(source, spec, findings, 0.2 if spec.name == "digits" else 0.1)


def split_source(source: Source, spec: DataSpec, findings: Findings, usual_share: float) -> DataSet:
    """`usual_share` is held out where neither the source nor the spec says otherwise."""
    train = _usable(source.train, spec, "training", findings)
    if source.validation is not None and not spec.validation_fraction:
        validation = _usable(source.validation, spec, "validation", findings)
        return DataSet(train, validation, source.classes, findings)

    generator = torch.Generator().manual_seed(SPLIT_SEED)
    order = torch.randperm(len(train), generator=generator).numpy()
    count = max(round((spec.validation_fraction or usual_share) * len(order)), 1)
    if count == len(order):
        raise SetupError("data: there is one sample, which cannot serve to train and to validate")
    held = _held_out(train, order, count)
    return DataSet(
        Subset(train, order[~held]), Subset(train, order[held]), source.classes, findings
    )


def _held_out(samples: Samples, order: np.ndarray, count: int) -> np.ndarray:
    """Marks the first `count` of the order, passing over a class's last sample."""
    held = np.arange(len(order)) < count
    if labels := samples.labels():
        places = np.argsort(order)[labels.samples]
        last = np.full(labels.classes.max(initial=0) + 1, -1)
        np.maximum.at(last, labels.classes, places)
        spare = np.setdiff1d(np.arange(len(order)), last)
        if not len(spare):
            raise SetupError("data: no class has a second sample, to validate on")
        if ((last >= 0) & (last < count)).any():
            held = np.isin(np.arange(len(order)), spare[:count])
    return held


def _usable(samples: Samples, spec: DataSpec, role: str, findings: Findings) -> Samples:
    if not len(samples):
        raise SetupError(f"data: expected {role} samples in {spec.path or spec.name}; found none")
    if spec.unreadable == "fail" or not (problems := _find_unreadable(samples)):
        return samples
    if len(problems) == len(samples):
        raise SetupError(f"data: no {role} image is readable; {problems[0][1]}")
    causes = (problem.removeprefix("cannot read the image ") for _, problem in problems)
    findings.leave_out_parts(f"the {role} image is unreadable", causes, len(problems))
    return Subset(samples, np.delete(np.arange(len(samples)), [index for index, _ in problems]))


def _find_unreadable(samples: Samples) -> list[tuple[int, str]]:
    """Before training, so that the run is that of a set without these files."""

    def problem(index: int) -> str | None:
        try:
            samples[index]
        except UnreadableImageError as error:
            return str(error)
        return None

    def search() -> list[tuple[int, str]]:
        return [(i, text) for i, text in enumerate(map_on_all_cores(problem, len(samples))) if text]

    def fill(folder: Path) -> None:
        (folder / "problems.json").write_text(json.dumps(search()))

    if (fingerprint := samples.fingerprint()) is None:
        return search()
    return json.loads((made_once(f"{fingerprint}-unreadable", fill) / "problems.json").read_text())
