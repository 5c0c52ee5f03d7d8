"""Finds the images that a table or an annotation file names, among the files of its data set.

Only those files are looked at, so a name cannot lead out of the folder.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from gsbp_ray.errors import SetupError
from gsbp_ray.spec.workload import DataSpec
from gsbp_ray.workloads.data.decoding import missing_image
from gsbp_ray.workloads.data.folders import one_spelling
from gsbp_ray.workloads.data.split_names import split_in

Parts = tuple[str, ...]


class ImageIndex:
    def __init__(self, paths: Iterable[str], folder: Path, spec: DataSpec) -> None:
        self._folder, self._spec = folder, spec
        self._by_ending: dict[Parts, list[str]] = defaultdict(list)
        self._folders: set[str] = set()
        self._splits: dict[str, str | None] = {}
        start = len(os.path.join(folder, ""))
        for path in paths:
            *parents, name = _parts(path[start:])
            self._folders.update(parents[-1:])
            # Tables often leave out the suffix, and Windows ignores case.
            for last in {name, name.lower(), name.rpartition(".")[0]}:
                for first in range(len(parents) + 1):
                    self._by_ending[*parents[first:], last].append(path)

    def has(self, name: str) -> bool:
        return bool(self._matches(name)[0])

    def find_all(self, splits: Sequence[tuple[str, Sequence[str]]]) -> list[list[str]]:
        """Each split is its file of annotations, with the names in that.

        What is missing gets a path that cannot be read, and never another name's image.
        """
        found = [[self._find(name, origin) for name in names] for origin, names in splits]
        best: dict[str, tuple[int, bool]] = {}
        for path, fit in (entry for split in found for entry in split):
            best[path] = max(fit, best.get(path, fit))
        return [
            [
                path if path and fit == best[path] else missing_image(self._folder, _flat(name))
                for (path, fit), name in zip(split, names, strict=True)
            ]
            for split, (_, names) in zip(found, splits, strict=True)
        ]

    def _find(self, name: str, origin: str) -> tuple[str, tuple[int, bool]]:
        """The path, and how well it fits: by so many parts, and in its own split's folder."""
        found, depth = self._matches(name)
        split = self._split_of(origin)
        own = [path for path in found if self._split_of(os.path.dirname(path)) == split]
        found = own or found
        if len(found) > 1:
            beside = os.path.join(os.path.dirname(origin), *_parts(name))
            found = [path for path in found if one_spelling(path) == one_spelling(beside)] or found
        if len(found) > 1:
            listing = ", ".join(found[:5]) + ", ..." * (len(found) > 5)
            raise SetupError(f"data.path: the image {name} could be any of {listing}")
        return found[0] if found else "", (depth, bool(own))

    def _matches(self, name: str) -> tuple[list[str], int]:
        """Those that end most like the name. Its first folders may be of another machine."""
        *parents, last = _parts(name) or ("",)
        for first in range(len(parents) + 1):
            if first == len(parents) and self._folders.intersection(parents[-1:]):
                break  # its folder is here, and does not hold it
            for spelling in (last, last.lower()):
                if found := self._by_ending.get((*parents[first:], spelling)):
                    return found, len(parents) - first
        return [], 0

    def _split_of(self, path: str) -> str | None:
        if path not in self._splits:
            self._splits[path] = split_in(os.path.relpath(path, self._folder), self._spec)
        return self._splits[path]


def _parts(name: str) -> Parts:
    parts = one_spelling(name).strip().replace("\\", "/").split("/")
    return tuple(part for part in parts if part not in ("", ".", ".."))


def _flat(name: str) -> str:
    return "/".join(_parts(name)).replace("\0", "")
