"""From a spec to its training and validation samples."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from gsbp_ray.errors import SetupError
from gsbp_ray.records.split_record import TRAINING, VALIDATION, EarlierData, SplitRecord
from gsbp_ray.spec.data_roots import DataRoots
from gsbp_ray.spec.tasks import TaskName
from gsbp_ray.spec.workload import DataSpec
from gsbp_ray.workloads.data import resuming, upgrades
from gsbp_ray.workloads.data.decoding import UnreadableImageError
from gsbp_ray.workloads.data.findings import Findings
from gsbp_ray.workloads.data.holding_out import choose_sides
from gsbp_ray.workloads.data.node_cache import made_once
from gsbp_ray.workloads.data.samples import Samples, Source, Subset
from gsbp_ray.workloads.data.sources import open_source
from gsbp_ray.workloads.data.threads import map_on_all_cores


@dataclass(frozen=True)
class DataSet:
    train: Samples
    validation: Samples
    classes: list[str]
    findings: Findings
    record: SplitRecord  # of the data that the run began with
    changes: str | None  # since then


def open_data(
    spec: DataSpec, task: TaskName, roots: DataRoots = None, earlier: EarlierData | None = None
) -> DataSet:
    findings, share = Findings(), 0.2 if spec.name == "digits" else 0.1
    source = upgrades.table_source(spec, roots, findings, earlier)
    source = source or open_source(spec, task, roots, findings)
    return split_source(source, spec, findings, lambda _: share, earlier)


def split_source(
    source: Source,
    spec: DataSpec,
    findings: Findings,
    usual_share: Callable[[int], float],
    earlier: EarlierData | None,
) -> DataSet:
    """Of so many samples, `usual_share` is held out unless the source or the spec has a say."""
    train = _usable(source.train, spec, "training", findings)
    given = None if spec.validation_fraction else source.validation
    given = None if given is None else _usable(given, spec, "validation", findings)
    source = replace(source, train=train, validation=given)
    share, changes = spec.validation_fraction or usual_share(len(train)), None
    if earlier is None:
        sides = choose_sides(source, share, findings)
        record = resuming.record_of(source, sides)
    else:
        record = earlier.split or upgrades.converted_record(source, share, earlier.report)
        sides, changes = resuming.keep_sides(source, record)

    own, others = np.split(sides, [len(train)])
    scored = (given, others) if given is not None and VALIDATION in others else (train, own)
    splits = _side(train, own, TRAINING), _side(*scored, VALIDATION)
    return DataSet(*splits, source.classes, findings, record, changes)


def _side(samples: Samples, sides: np.ndarray, side: int) -> Samples:
    return samples if (sides == side).all() else Subset(samples, np.flatnonzero(sides == side))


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
