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
    names = class_names((name for _, name in (*train, *(validation or ()))), spec, findings)
    classes = sorted({names[name] for _, name in train}, key=class_order)
    if len(classes) < 2:
        raise SetupError(f"data.path: expected two or more classes in {spec.path}; found {classes}")
    if unknown := sorted({names[name] for _, name in validation or ()} - set(classes)):
        raise SetupError(
            f"data.path: the validation split has classes that train lacks: {unknown[:20]}"
        )
    numbers = {name: number for number, name in enumerate(classes)}

    def samples(files: Labelled) -> LabelledFiles:
        findings.use(path for path, _ in files)
        ordered = sorted(((numbers[names[name]], path) for path, name in files), key=lambda f: f[0])
        labels = [label for label, _ in ordered]
        return LabelledFiles((path for _, path in ordered), labels, spec.white_level)

    return Source(samples(train), None if validation is None else samples(validation), classes)
