"""From image files with their classes' names to a source."""

from collections.abc import Callable, Sequence
from typing import Any

from gsbp_ray.errors import SetupError
from gsbp_ray.spec.workload import DataSpec
from gsbp_ray.workloads.data.class_names import class_names
from gsbp_ray.workloads.data.findings import Findings
from gsbp_ray.workloads.data.samples import LabelledFiles, Source

Labelled = Sequence[tuple[str, str]]  # paths, each with its class as it was spelled


def labelled_source(
    train: Labelled,
    validation: Labelled | None,
    spec: DataSpec,
    findings: Findings,
    class_order: Callable[[str], Any] = str,
) -> Source:
    trained, scored = ([name for _, name in files or ()] for files in (train, validation))
    classes, numbers = class_numbers(trained, scored, spec, findings, class_order)

    def samples(files: Labelled) -> LabelledFiles:
        findings.use(path for path, _ in files)
        ordered = sorted(((numbers[name], path) for path, name in files), key=lambda f: f[0])
        labels = [label for label, _ in ordered]
        return LabelledFiles((path for _, path in ordered), labels, spec.white_level)

    return Source(samples(train), None if validation is None else samples(validation), classes)


def class_numbers(
    train: Sequence[str],
    validation: Sequence[str],
    spec: DataSpec,
    findings: Findings,
    class_order: Callable[[str], Any],
) -> tuple[list[str], dict[str, int]]:
    """The classes, and each spelling's number."""
    names = class_names([*train, *validation], spec, findings)
    classes = sorted({names[name] for name in train}, key=class_order)
    if len(classes) < 2:
        raise SetupError(f"data.path: expected two or more classes in {spec.path}; found {classes}")
    if unknown := sorted({names[name] for name in validation} - set(classes)):
        raise SetupError(
            f"data.path: the validation split has classes that train lacks: {unknown[:20]}"
        )
    numbers = {name: number for number, name in enumerate(classes)}
    return classes, {spelling: numbers[name] for spelling, name in names.items()}
