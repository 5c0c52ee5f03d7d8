"""Accounts for every file of a data set: it is used, or left out for a reason."""

import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from gsbp_ray.records.data_report import LeftOut
from gsbp_ray.workloads.data.decoding import EXTENSIONS, HEIF_EXTENSIONS
from gsbp_ray.workloads.data.folders import is_litter

EXAMPLES = 5


class Findings:
    def __init__(self) -> None:
        self.warnings: list[str] = []
        self._folder: Path | None = None
        self._used: set[str] = set()
        self._reasons: dict[str, str] = {}  # by a file's or a folder's path
        self._parts: dict[str, list[str]] = defaultdict(list)
        self._counts: dict[str, int] = defaultdict(int)
        self._why_an_image_is_unused = "no annotation names this image"

    def cover(self, folder: Path, why_an_image_is_unused: str | None = None) -> None:
        """What lies below `folder`, and is neither used nor explained, is reported too."""
        self._folder = folder
        self._why_an_image_is_unused = why_an_image_is_unused or self._why_an_image_is_unused

    def use(self, paths: Iterable[str | Path]) -> None:
        self._used.update(map(os.path.normpath, paths))

    def leave_out(self, path: str | Path, reason: str) -> None:
        """A file, or whatever is not used in a folder."""
        self._reasons[os.path.normpath(path)] = reason

    def leave_out_parts(self, reason: str, examples: Iterable[str], count: int = 1) -> None:
        """Of a file that is used: its rows, or its boxes."""
        self._counts[reason] += count
        self._parts[reason] = [*self._parts[reason], *examples][:EXAMPLES]

    def warn(self, text: str) -> None:
        self.warnings.append(text)

    def left_out(self) -> list[LeftOut]:
        files = defaultdict(list)
        for path, reason in self._unused():
            files[reason].append(os.path.relpath(path, self._folder) if self._folder else path)
        found = [(reason, len(paths), sorted(paths)[:EXAMPLES]) for reason, paths in files.items()]
        found += [(reason, n, self._parts[reason]) for reason, n in self._counts.items() if n]
        return [
            LeftOut(reason=printable(reason), count=count, examples=list(map(printable, examples)))
            for reason, count, examples in sorted(found, key=lambda entry: (-entry[1], entry[0]))
        ]

    def _unused(self) -> Iterable[tuple[str, str]]:
        if self._folder is None:
            return
        for parent, folders, files in os.walk(os.path.normpath(self._folder)):
            above = (Path(parent), *Path(parent).parents)
            given = next((self._reasons[str(p)] for p in above if str(p) in self._reasons), None)
            for name in filter(is_litter, folders + files):
                yield os.path.join(parent, name), "it is hidden, or was left behind by a tool"
            folders[:] = [name for name in folders if not is_litter(name)]
            links = [name for name in folders if os.path.islink(os.path.join(parent, name))]
            for path in (os.path.join(parent, name) for name in files if not is_litter(name)):
                if path not in self._used:
                    yield path, self._reasons.get(path) or given or self._by_suffix(path)
            for path in (os.path.join(parent, name) for name in links):
                if path in self._reasons:  # the walk does not follow it
                    yield path, self._reasons[path]

    def _by_suffix(self, path: str) -> str:
        suffix = Path(path).suffix.lower()
        if suffix in EXTENSIONS:
            return self._why_an_image_is_unused
        if suffix in HEIF_EXTENSIONS:
            return f"{suffix} images are read only with gsbp-ray[heif] installed"
        return f"this reader has no use for {suffix or 'suffixless'} files here"


def printable(text: str) -> str:
    """A file's name need not be UTF-8."""
    return text.encode(errors="backslashreplace").decode()
