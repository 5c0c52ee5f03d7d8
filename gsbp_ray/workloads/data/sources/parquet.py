"""Parquet files in the Hugging Face image layout: a column of {bytes, path}, and one of labels."""

import io
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gsbp_ray.errors import SetupError
from gsbp_ray.spec.data_roots import DataRoots, locate
from gsbp_ray.spec.workload import DataSpec
from gsbp_ray.workloads.data import folders, split_names
from gsbp_ray.workloads.data.class_names import class_names
from gsbp_ray.workloads.data.contents import Contents, digest_each, digest_of_bytes
from gsbp_ray.workloads.data.decoding import open_upright_rgb
from gsbp_ray.workloads.data.findings import Findings
from gsbp_ray.workloads.data.node_cache import made_once
from gsbp_ray.workloads.data.samples import Labels, Paths, Sample, Source, digest_of

LABEL_COLUMNS = ("label", "labels", "fine_label", "class", "target")


class Rows:
    """A row group is read whole, so shuffled reads need the images copied out of it first."""

    def __init__(self, files: list[str], labels: list[list[int]], white: float | None) -> None:
        self._white = white
        self._files, self._labels = files, np.concatenate(labels).astype(np.int64)
        self._first_rows = np.cumsum([0, *map(len, labels)])
        self._version = Paths(files).version
        folder = made_once(f"{self._version}-images", self._unpack)
        self._offsets = np.load(folder / "offsets.npy")
        self._images = pa.OSFile(str(folder / "images"))

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, index: int) -> Sample:
        file = io.BytesIO(self._read(index))
        return open_upright_rgb(file, f"in {self.name(index)}", self._white), int(
            self._labels[index]
        )

    def _read(self, index: int) -> bytes:
        start, end = self._offsets[index : index + 2].tolist()
        return os.pread(self._images.fileno(), end - start, start)

    def name(self, index: int) -> str:
        file = int(np.searchsorted(self._first_rows, index, "right")) - 1
        return f"row {index - self._first_rows[file]} of {self._files[file]}"

    def contents(self) -> Contents:
        digests = digest_each(lambda i: digest_of_bytes(self._read(i)), len(self), self._version)
        return Contents.one_each(digests)

    def labels(self) -> Labels:
        return Labels.one_each(self._labels)

    def fingerprint(self) -> str:
        return digest_of([f"{self._version} {self._white}".encode(), self._labels.tobytes()])

    def _unpack(self, folder: Path) -> None:
        offsets = [0]
        with (folder / "images").open("wb") as images:
            for path in self._files:
                with _opened(path) as file:
                    for batch in file.iter_batches(64, columns=[_columns(file, path)[0]]):
                        for cell in batch.column(0).to_pylist():
                            content = cell["bytes"] if isinstance(cell, dict) else cell
                            offsets.append(offsets[-1] + images.write(content or b""))
        np.save(folder / "offsets.npy", offsets)


def open_parquet(spec: DataSpec, roots: DataRoots, findings: Findings) -> Source:
    train_files, validation_files = _find_files(spec, roots, findings)
    labels = {path: _labels(path) for path in (*train_files, *(validation_files or ()))}
    texts = (value for values in labels.values() for value in values if isinstance(value, str))
    names = class_names(texts, spec, findings)
    labels = {path: [names.get(value, value) for value in own] for path, own in labels.items()}
    values: Any = sorted({value for path in train_files for value in labels[path]})
    if declared := _declared_classes(train_files[0]):
        values = range(len(declared))
    if len(values) < 2:
        raise SetupError(f"data.path: expected two or more classes in {spec.path}; found {values}")
    numbers = {value: number for number, value in enumerate(values)}

    def rows(files: list[str]) -> Rows:
        for path in files:
            if unknown := set(labels[path]) - numbers.keys():
                raise SetupError(
                    f"data.path: {path} has the label {min(unknown)!r}, which is not a class of "
                    "the training split. If it is unlabelled, set data.validation_fraction."
                )
        return Rows(
            files, [[numbers[value] for value in labels[path]] for path in files], spec.white_level
        )

    validation = rows(validation_files) if validation_files else None
    return Source(rows(train_files), validation, declared or list(map(str, values)))


def _find_files(
    spec: DataSpec, roots: DataRoots, findings: Findings
) -> tuple[list[str], list[str] | None]:
    assert spec.path is not None
    place = locate("data.path", spec.path, roots)
    if place.is_file():
        return [str(place)], None
    findings.cover(place, "it is an image outside the Parquet files")
    if not (paths := list(folders.files_under(place, (".parquet",), roots))):
        raise folders.wrong_layout(place, ".parquet files, such as train-00000-of-00001.parquet")
    return split_names.choose_files(paths, place, spec, findings)


@contextmanager
def _opened(path: str) -> Iterator[pq.ParquetFile]:
    try:
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            yield file
    except pa.ArrowException as error:
        raise SetupError(f"data.path: cannot read {path} as Parquet: {error}") from error


def _columns(file: pq.ParquetFile, path: str) -> tuple[str, str]:
    """The names of the image column and the label column."""

    def holds_images(kind: pa.DataType) -> bool:
        if pa.types.is_struct(kind):
            return kind.get_field_index("bytes") >= 0
        return pa.types.is_binary(kind) or pa.types.is_large_binary(kind)

    schema = file.schema_arrow
    images = [field.name for field in schema if holds_images(field.type)]
    labels = [name for name in LABEL_COLUMNS if name in schema.names]
    if not images or not labels or pa.types.is_nested(schema.field(labels[0]).type):
        found = ", ".join(f"{field.name} ({field.type})" for field in schema)
        raise SetupError(
            f"data.path: expected {path} to have a column of images, and one of single labels "
            f"named {' or '.join(LABEL_COLUMNS)}; found {found}"
        )
    return images[0], labels[0]


def _labels(path: str) -> list[Any]:
    with _opened(path) as file:
        column = file.read([_columns(file, path)[1]]).column(0)
    if missing := column.is_null(nan_is_null=True).to_numpy().sum():
        raise SetupError(f"data.path: {missing} rows of {path} have no label")
    return column.to_pylist()


def _declared_classes(path: str) -> list[str] | None:
    with _opened(path) as file:
        about = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
        features = about.get("info", {}).get("features", {})
        return features.get(_columns(file, path)[1], {}).get("names")
