"""The files that a text job's `data.path` names, in a folder or under an s3:// address."""

import os
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
from pyarrow import fs

from gsbp_ray.errors import SetupError
from gsbp_ray.spec import data_roots
from gsbp_ray.spec.data_roots import DataRoots
from gsbp_ray.spec.workload import DataSpec
from gsbp_ray.workloads.data import documents, folders, rows
from gsbp_ray.workloads.data.node_cache import made_once
from gsbp_ray.workloads.data.samples import digest_of

_TEXT = documents.PLAIN + rows.EXTENSIONS


@dataclass(frozen=True)
class Listing:
    files: fs.FileSystem
    root: str
    paths: list[str]  # in order, and without what tools leave behind
    version: str | None = None  # of objects, which changes when one does

    @classmethod
    def of(cls, spec: DataSpec, roots: DataRoots) -> "Listing":
        assert spec.path
        if data_roots.is_address(spec.path):
            listing = cls._of_objects(spec.path, roots)
        else:
            place = data_roots.locate("data.path", spec.path, roots)
            paths = [str(place)] if place.is_file() else folders.files_under(place, ("",), roots)
            listing = cls(fs.LocalFileSystem(), str(place), list(paths))
        if listing.is_file:
            folders.refuse_splits_of_a_file(spec)
        return listing

    @classmethod
    def _of_objects(cls, address: str, roots: DataRoots) -> "Listing":
        if not data_roots.allows_address(address, roots):
            raise data_roots.refusal(address, roots)
        try:
            files, root = fs.FileSystem.from_uri(address)
            found = [files.get_file_info(root := root.rstrip("/"))]
            if found[0].type == fs.FileType.Directory:
                found = files.get_file_info(fs.FileSelector(root, recursive=True))
        except (pa.ArrowException, OSError) as error:
            raise SetupError(f"data.path: cannot list {address}: {error}") from error
        objects = sorted(
            (each.path, each.size, each.mtime_ns)
            for each in found
            if each.is_file and not any(map(folders.is_litter, each.path[len(root) :].split("/")))
        )
        if not objects:
            raise SetupError(f"data.path: there is nothing at {address}")
        version = digest_of([f"{address} {objects}".encode()])
        return cls(files, root, [path for path, *_ in objects], version)

    @property
    def is_file(self) -> bool:
        return self.paths == [self.root]

    def name_of(self, path: str) -> str:
        return os.path.basename(path) if self.is_file else os.path.relpath(path, self.root)

    def with_suffix(self, suffix: str) -> list[str]:
        return [path for path in self.paths if path.lower().endswith(suffix)]

    def has_only(self, suffix: str) -> bool:
        """But for notes, and for files that are no text either."""
        others = (rows.kind_of(p) for p in self.paths if not folders.describes_the_data(p))
        return all(kind == suffix or kind not in _TEXT for kind in others)

    def on_this_node(self) -> Path:
        """Text must be tokenised whole, so objects are copied once."""
        if not self.version:
            return Path(self.root)

        def copy(folder: Path) -> None:
            for path in self.paths:
                target = folder / self.name_of(path)
                target.parent.mkdir(parents=True, exist_ok=True)
                if self.is_file or rows.kind_of(path) in _TEXT:
                    fs.copy_files(path, str(target), self.files)
                else:
                    target.touch()  # so that it is reported as left out

        folder = made_once(f"{self.version}-objects", copy)
        return folder / self.name_of(self.root) if self.is_file else folder
