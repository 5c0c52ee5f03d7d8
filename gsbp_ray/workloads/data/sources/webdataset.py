"""WebDataset shards: tar files in which an image and its class have one name.

Only their headers and labels are read at first, and each image when a batch needs it.
"""

import io
import json
import os
import tarfile
from collections import defaultdict
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from gsbp_ray.errors import SetupError
from gsbp_ray.spec.data_roots import DataRoots, locate
from gsbp_ray.spec.workload import DataSpec
from gsbp_ray.workloads.data import folders, split_names
from gsbp_ray.workloads.data.class_names import numbers_first
from gsbp_ray.workloads.data.contents import Contents, digest_of_bytes
from gsbp_ray.workloads.data.decoding import EXTENSIONS, open_upright_rgb
from gsbp_ray.workloads.data.findings import Findings, printable
from gsbp_ray.workloads.data.node_cache import made_once
from gsbp_ray.workloads.data.progress import progress
from gsbp_ray.workloads.data.samples import Labels, Paths, Sample, Source
from gsbp_ray.workloads.data.sources.labelled import class_numbers

_LABELS, _LABEL_KEYS = (".cls", ".cls.txt", ".class", ".json"), ("label", "cls", "class")
# Their last bytes depend on the whole picture, so with the size those tell copies.
_COMPRESSED, _LAST_BYTES = (".jpg", ".jpeg", ".png", ".webp"), 512
# Compressed ones are listed too, so that they are refused and not passed over.
_ARCHIVES = ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst"
_LONGEST_LABEL = 2**20
_INDEX = pa.schema(
    {"shard": pa.int32(), "name": pa.string(), "start": pa.int64(), "size": pa.int64()}
    | {"digest": pa.uint64(), "label": pa.string()}
)


class Shards:
    def __init__(
        self, paths: list[str], index: pa.Table, labels: list[int], white: float | None
    ) -> None:
        self._paths, self._white, self._labels = paths, white, np.array(labels, np.int64)
        self._names, self._digests = index["name"], index["digest"].to_numpy()
        self._places = np.stack([index[name].to_numpy() for name in ("shard", "start", "size")], 1)

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, index: int) -> Sample:
        shard, start, size = self._places[index].tolist()
        with open(self._paths[shard], "rb", buffering=0) as file:
            content = io.BytesIO(os.pread(file.fileno(), size, start))
        return open_upright_rgb(content, self.name(index), self._white), int(self._labels[index])

    def name(self, index: int) -> str:
        return f"{self._names[index].as_py()} in {self._paths[self._places[index, 0]]}"

    def labels(self) -> Labels:
        return Labels.one_each(self._labels)

    def contents(self) -> Contents:
        return Contents.one_each(self._digests)

    def fingerprint(self) -> None:
        """Or all images would be decoded before the first step."""


def open_webdataset(spec: DataSpec, roots: DataRoots, findings: Findings) -> Source:
    assert spec.path is not None
    if (place := locate("data.path", spec.path, roots)).is_file():
        folders.refuse_splits_of_a_file(spec)
        splits = [[str(place)]]
    else:
        findings.cover(place, "it is an image outside the shards")
        if not (paths := list(folders.files_under(place, _ARCHIVES, roots))):
            raise folders.wrong_layout(place, ".tar files that are not compressed")
        splits = [
            files for files in split_names.choose_files(paths, place, spec, findings) if files
        ]
    indexes = [_index(files, findings) for files in splits]
    spellings = [index["label"].to_pylist() for index in indexes]
    classes, numbers = class_numbers(
        spellings[0], spellings[1:] and spellings[1], spec, findings, numbers_first
    )
    train, *validation = (
        Shards(files, index, [numbers[name] for name in names], spec.white_level)
        for files, index, names in zip(splits, indexes, spellings, strict=True)
    )
    return Source(train, next(iter(validation), None), classes)


def _index(paths: list[str], findings: Findings) -> pa.Table:
    """Made once on each node."""

    def fill(folder: Path) -> None:
        left_out: dict[str, list[str]] = defaultdict(list)
        with (
            pq.ParquetWriter(folder / "index", _INDEX) as writer,
            progress("Listing the shards", len(paths)) as show,
        ):
            for number, path in enumerate(paths):
                rows = [{"shard": number, **row} for row in _scan(path, left_out)]
                writer.write_table(pa.Table.from_pylist(rows, _INDEX))
                show(number)
        counted = {reason: [len(names), names[:5]] for reason, names in left_out.items()}
        (folder / "left-out.json").write_text(json.dumps(counted))

    folder = made_once(f"{Paths(paths).version}-shards", fill)
    for reason, (count, names) in json.loads((folder / "left-out.json").read_text()).items():
        findings.leave_out_parts(reason, names, count)
    return pq.read_table(folder / "index").combine_chunks()


def _scan(path: str, left_out: dict[str, list[str]]) -> list[dict[str, object]]:
    images: dict[str, dict[str, object]] = {}
    labels: dict[str, str] = {}
    try:
        with open(path, "rb", buffering=0) as file, tarfile.open(fileobj=file, mode="r:") as shard:
            for member in filter(tarfile.TarInfo.isfile, shard):
                folder, _, base = (name := printable(member.name)).rpartition("/")
                key, kind = f"{folder}/{base.partition('.')[0]}", base.lower()
                if any(map(folders.is_litter, os.path.normpath(name).split("/"))):
                    left_out["it is hidden, or was left behind by a tool"].append(name)
                elif kind.endswith(EXTENSIONS) and key in images:
                    raise SetupError(
                        f"data.path: {path} has {images[key]['name']} and {name} for one sample"
                    )
                elif kind.endswith(EXTENSIONS):
                    place = {"name": name, "start": member.offset_data, "size": member.size}
                    images[key] = place | {"digest": _digest(file, member)}
                elif not kind.endswith(_LABELS):
                    left_out["it is neither an image nor a class"].append(name)
                elif (label := _label(file, member)) and not (
                    key in labels and kind.endswith(".json")
                ):
                    labels[key] = label
    except (tarfile.TarError, ValueError) as error:
        if isinstance(error, SetupError):
            raise
        raise SetupError(
            f"data.path: cannot read {path} as a plain, whole tar file: {error}"
        ) from error
    if missing := [images[key]["name"] for key in images.keys() - labels.keys()]:
        raise SetupError(
            f"data.path: {len(missing):,} images of {path} have no class, such as {missing[0]}: "
            "give each a .cls file, or a .json file with a label"
        )
    if alone := sorted(labels.keys() - images.keys()):
        left_out["the class has no image"] += [key.lstrip("/") for key in alone]
    return [image | {"label": labels[key]} for key, image in images.items()]


def _digest(file: IO[bytes], image: tarfile.TarInfo) -> int:
    length = (
        min(image.size, _LAST_BYTES) if image.name.lower().endswith(_COMPRESSED) else image.size
    )
    last = os.pread(file.fileno(), length, image.offset_data + image.size - length)
    return int.from_bytes(digest_of_bytes(b"%d " % image.size + last), "little")


def _label(file: IO[bytes], member: tarfile.TarInfo) -> str | None:
    content = os.pread(file.fileno(), min(member.size, _LONGEST_LABEL), member.offset_data)
    text = content.decode("utf-8-sig")
    if not member.name.lower().endswith(".json"):
        return text.strip()
    about = json.loads(text)
    values = (about.get(key) for key in _LABEL_KEYS if isinstance(about, dict))
    return next((str(value) for value in values if isinstance(value, int | float | str)), None)
