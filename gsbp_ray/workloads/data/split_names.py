"""Tells the splits of a data set by the names that people give them."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TypeVar

from gsbp_ray.errors import SetupError
from gsbp_ray.spec.workload import DataSpec
from gsbp_ray.workloads.data.findings import Findings

TRAINING_NAMES = ("train", "training")
# In the order of preference.
VALIDATION_NAMES = ("val", "valid", "validation", "test", "testing", "dev", "eval")
_FILLERS = "dataset|data|set|images|imgs|img|split|seg|of"
_SPLIT_WORD = re.compile(
    rf"(?<![a-z])({'|'.join(TRAINING_NAMES + VALIDATION_NAMES)})(?:{_FILLERS})?(?![a-z])"
)

Split = TypeVar("Split")


def split_word(name: str) -> tuple[str | None, str]:
    """The split that a name such as Training_Set has in it, and what else the name says."""
    if not (found := _SPLIT_WORD.search(name := name.lower())):
        return None, name
    rest = re.findall(r"[^\W\d_]+", f"{name[: found.start()]} {name[found.end() :]}")
    return found[1], " ".join(word for word in rest if not re.fullmatch(_FILLERS, word))


def training_names(names: Iterable[str]) -> list[str]:
    """Such as train, training_set, or cars_train beside cars_test; but not bullet_train."""
    words = {name: split_word(name) for name in names}
    paired = {rest for word, rest in words.values() if word in VALIDATION_NAMES}
    found = {name: rest for name, (word, rest) in words.items() if word in TRAINING_NAMES}
    return (
        [name for name in TRAINING_NAMES if name in found][:1]
        or [name for name, rest in found.items() if not rest]
        or [name for name, rest in found.items() if rest in paired]
    )


def choose_splits(found: Mapping[str, Split], spec: DataSpec) -> tuple[Split, Split | None]:
    """The training and the validation split, of those found by their lower-case names."""

    def choose(field: str, usual: list[str], required: bool) -> str | None:
        asked = getattr(spec, field)
        names = [asked.lower()] if asked else usual
        if len(names) > 1:
            raise SetupError(f"data.{field}: choose one of {', '.join(names)} in {spec.path}")
        if not (names and names[0] in found) and (asked or required):
            raise SetupError(
                f"data.{field}: expected a split named {asked or 'train'} in {spec.path}; "
                f"found {', '.join(sorted(filter(None, found))) or 'none'}"
            )
        return names[0] if names else None

    train = choose("train_split", training_names(found), required=True)
    assert train is not None
    if spec.validation_fraction:
        return found[train], None
    validation = choose("validation_split", _validation_names(found, train), required=False)
    return found[train], None if validation is None else found[validation]


def _validation_names(names: Iterable[str], train: str) -> list[str]:
    words = {name: split_word(name) for name in names if name != train}
    for usual in VALIDATION_NAMES:
        fitting = (usual, ""), (usual, split_word(train)[1])
        if found := [usual] if usual in words else [n for n in words if words[n] in fitting]:
            return found
    return []


def split_in(relative_path: str, spec: DataSpec) -> str | None:
    """The split that a path such as annotations/instances_val2017.json names, innermost first."""
    chosen = [name.lower() for name in (spec.train_split, spec.validation_split) if name]
    for part in reversed(relative_path.lower().split("/")):
        for name in chosen:
            if re.search(rf"(?<![a-z]){re.escape(name)}(?![a-z])", part):
                return name
        if found := _SPLIT_WORD.findall(part):
            return min(found, key=(TRAINING_NAMES + VALIDATION_NAMES).index)
    return None


def choose_files(
    paths: Iterable[str], folder: Path, spec: DataSpec, findings: Findings
) -> tuple[list[str], list[str] | None]:
    """The files to train and to validate on, by their names. Without such names, all train."""
    paths, splits = list(paths), defaultdict(list)
    for path in paths:
        splits[split_in(os.path.relpath(path, folder), spec) or ""].append(path)
    if not spec.train_split and splits.keys() <= {"", "dev", "eval"} - {spec.validation_split}:
        splits = defaultdict(list, train=paths)
    return choose_among(splits, spec, findings)


def choose_among(
    splits: Mapping[str, list[str]], spec: DataSpec, findings: Findings
) -> tuple[list[str], list[str] | None]:
    """As `choose_splits`, and it reports the files that are in neither."""
    train, validation = choose_splits(splits, spec)
    for name, files in splits.items():
        for path in files:
            findings.leave_out(path, unused_split(name) if name else "its name is of no split")
    findings.use([*train, *(validation or ())])
    return train, validation


def choose_folders(
    inside: Mapping[str, Path], spec: DataSpec, findings: Findings
) -> tuple[Path, Path | None]:
    """As `choose_splits`, and it reports the folders that are neither."""
    train, validation = choose_splits(inside, spec)
    for path in {*inside.values()} - {train, validation}:
        findings.leave_out(path, unused_split(path.name))
    return train, validation


def one_file_each(splits: Iterable[list[str] | None], noun: str, advice: str) -> list[str]:
    """For a layout that describes a split in a single file. A split with none is passed over."""
    found = []
    for files in filter(None, splits):
        if len(files) > 1:
            raise SetupError(
                f"data.path: expected one {noun} for a split; found {', '.join(files)}. {advice}"
            )
        found += files
    return found


def unused_split(name: str) -> str:
    return f"it is in {name}, which is neither the training nor the validation split"
