"""Looks through a user's folders as they really are."""

import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

from gsbp_ray.errors import SetupError
from gsbp_ray.spec import data_roots
from gsbp_ray.spec.data_roots import DataRoots
from gsbp_ray.spec.workload import DataSpec
from gsbp_ray.workloads.data.rows import split_name

_LITTER = "__macosx", "__pycache__", "thumbs.db", "desktop.ini", "@eadir"


_NOTES = re.compile(
    r"(readme|licen[cs]e|dataset_infos?|dataset_?card|citation)([._-][a-z]{2})?", re.I
)


def describes_the_data(path: str) -> bool:
    return bool(_NOTES.fullmatch(os.path.basename(split_name(path)[0])))


def is_litter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _LITTER


def one_spelling(name: str) -> str:
    """macOS stores an accent apart from its letter, and most programs join them."""
    return unicodedata.normalize("NFC", name)


def data_folder(spec: DataSpec, roots: DataRoots) -> Path:
    assert spec.path is not None
    folder = data_roots.locate("data.path", spec.path, roots)
    if not folder.is_dir():
        raise SetupError(f"data.path: expected a folder; {folder} is a file")
    return folder


def visible(folder: Path, roots: DataRoots) -> list[tuple[str, os.DirEntry[str]]]:
    """Sorted by name, and without what tools leave behind."""
    named = []
    for entry in os.scandir(folder):
        if is_litter(entry.name):
            continue
        if entry.is_symlink() and not data_roots.is_allowed(Path(entry.path), roots):
            raise data_roots.refusal(f"the target of the link {entry.path}", roots)
        named.append((one_spelling(entry.name), entry))
    return sorted(named, key=lambda pair: pair[0])


def subfolders(folder: Path, roots: DataRoots) -> dict[str, Path]:
    return {name: Path(entry.path) for name, entry in visible(folder, roots) if entry.is_dir()}


def files_under(folder: Path, extensions: tuple[str, ...], roots: DataRoots) -> Iterator[str]:
    for _, entry in visible(folder, roots):
        if entry.is_dir():
            if not (entry.is_symlink() and folder.resolve().is_relative_to(Path(entry).resolve())):
                yield from files_under(Path(entry.path), extensions, roots)
        elif entry.name.lower().endswith(extensions):
            yield entry.path


def wrong_layout(folder: Path, expected: str, more: str = "") -> SetupError:
    names = sorted(os.listdir(folder))
    found = ", ".join(names[:8]) + ", ..." * (len(names) > 8) or "nothing"
    more = more and f". {more[:500]}"
    return SetupError(f"data.path: expected {folder} to hold {expected}; found {found}{more}")


def refuse_splits_of_a_file(spec: DataSpec) -> None:
    if name := spec.train_split or spec.validation_split:
        raise SetupError(f"data.path: {spec.path} is all one split, so none is named {name}")


def read_text(path: str | Path) -> str:
    try:
        return Path(path).read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise SetupError(f"data.path: {path} is not UTF-8 text: {error}") from error
