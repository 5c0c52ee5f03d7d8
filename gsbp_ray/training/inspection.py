"""Looks at a job's data as the job would, and says what it finds."""

import time
from collections.abc import Iterator

import numpy as np
import torch

from gsbp_ray.records.data_report import DataReport, SplitReport
from gsbp_ray.records.split_record import EarlierData
from gsbp_ray.spec.data_roots import DataRoots
from gsbp_ray.spec.job import JobSpec
from gsbp_ray.training.batches import Sampler
from gsbp_ray.workloads.data.decoding import SCALING, Scaling
from gsbp_ray.workloads.data.findings import printable
from gsbp_ray.workloads.data.samples import Samples
from gsbp_ray.workloads.task import Task
from gsbp_ray.workloads.tasks import find_task

# For each split. What has not been decoded by then is first decoded in training.
TRIAL_S = 2.0
_NAMES_SHOWN = 10


def check_data(spec: JobSpec, roots: DataRoots, earlier: EarlierData | None = None) -> DataReport:
    report = inspect(task := find_task(spec, torch.device("cpu"), roots, earlier))
    require_a_step(task)
    return report


def require_a_step(task: Task) -> None:
    """Raises `SetupError` if the samples do not fill one."""
    Sampler.of(task.spec, task.data.train, rank=0, present=task.spec.cluster.workers)


def inspect(task: Task, trial_s: float = TRIAL_S) -> DataReport:
    """Raises `SetupError` for bad data. It decodes images for `trial_s` in each split."""
    data = task.data
    scalings: set[Scaling] = set()
    train, validation = (
        _describe(task, samples, trial_s, scalings) for samples in (data.train, data.validation)
    )
    warnings = list(data.findings.warnings)
    if data.changes:
        warnings.insert(0, f"{data.changes.capitalize()}.")
    for role, split in {"training": train, "validation": validation}.items():
        if absent := [name for name, count in (split.per_class or {}).items() if not count]:
            listing = ", ".join(absent[:_NAMES_SHOWN]) + ", ..." * (len(absent) > _NAMES_SHOWN)
            warnings.append(
                f"The {role} set has nothing of {len(absent)} of the classes: {listing}."
            )
    if any(scaling.loses_values for scaling in scalings):
        warnings.append("Some images have values under 0, or NaN, and those become black.")
    if (guesses := {s.guessed_white for s in scalings if s.guessed_white}) - {65_535}:
        levels = ", ".join(f"{level:g}" for level in sorted(guesses)[:_NAMES_SHOWN])
        warnings.append(
            f"Images of more than 8 bits were each scaled by their own range, with white at "
            f"{levels}. Set data.white_level to scale all alike."
        )
    return DataReport(
        task=str(task.spec.task),
        description=task.describe_data(),
        classes=list(map(printable, data.classes)),
        train=train,
        validation=validation,
        left_out=data.findings.left_out(),
        warnings=list(map(printable, warnings)),
        example=task.example(),
    )


def spell_findings(report: DataReport) -> Iterator[str]:
    for entry in report.left_out:
        more = ", ..." * (entry.count > len(entry.examples))
        yield f"Left out, as {entry.reason}: {entry.count:,} ({', '.join(entry.examples)}{more})"
    yield from (f"Warning: {warning}" for warning in report.warnings)


def _describe(task: Task, samples: Samples, trial_s: float, scalings: set[Scaling]) -> SplitReport:
    report, classes = SplitReport(samples=len(samples)), task.data.classes
    report.tokens = task.count_tokens(samples)
    if trial_s and not task.needs_loaders:
        samples[0]  # tokens of another kind show in any chunk
    if not (labels := samples.labels()):
        return report
    counts = np.bincount(labels.classes, minlength=len(classes)).tolist()
    report.per_class = dict(zip(map(printable, classes), counts, strict=False))
    report.decoded, deadline = 0, time.monotonic() + trial_s
    for index in np.random.default_rng(0).permutation(len(samples)).tolist():
        if time.monotonic() >= deadline:
            break
        scalings.update(filter(None, [getattr(samples[index][0], "info", {}).get(SCALING)]))
        report.decoded += 1
    return report
