"""What every source gives: numbered samples, each an image and its target."""

import hashlib
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
from PIL import Image

from gsbp_ray.workloads.data.contents import Contents, digest_each, digest_of_bytes, digest_of_file
from gsbp_ray.workloads.data.decoding import open_upright_rgb
from gsbp_ray.workloads.data.findings import EXAMPLES

# An RGB image, or a tensor from a user's own data set; and a class number, or `Boxes`.
Sample = tuple[Any, Any]


class Labels(NamedTuple):
    """One entry for each labelled image, or for each box."""

    samples: np.ndarray
    classes: np.ndarray  # from 0

    @classmethod
    def one_each(cls, classes: np.ndarray) -> "Labels":
        return cls(np.arange(len(classes)), classes)


class Samples(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Sample: ...

    def labels(self) -> Labels | None:
        """None where they are not known without reading every sample."""

    def contents(self) -> Contents | None:
        """None where a sample may be another each time that it is read."""

    def name(self, index: int) -> str:
        """By which its owner can find it."""

    def fingerprint(self) -> str | None:
        """Changes when the samples do. None where they must not be kept, as with random ones."""


@dataclass(frozen=True)
class Source:
    train: Samples
    validation: Samples | None
    classes: list[str]
    # Of the validation samples, those that are a part of a training document.
    excerpts: np.ndarray | None = None

    def splits(self) -> list[Samples]:
        return [self.train] if self.validation is None else [self.train, self.validation]


class Subset:
    def __init__(self, whole: Samples, indices: np.ndarray) -> None:
        self.parts = self._whole, self._indices = whole, indices

    def __len__(self) -> int:
        return len(self._indices)

    def __getitem__(self, index: int) -> Sample:
        return self._whole[int(self._indices[index])]

    def labels(self) -> Labels | None:
        if not (whole := self._whole.labels()):
            return None
        places = np.full(len(self._whole), -1)
        places[self._indices] = np.arange(len(self))
        kept = places[whole.samples] >= 0
        return Labels(places[whole.samples][kept], whole.classes[kept])

    def contents(self) -> Contents | None:
        """Only sets of images are asked, which have one entry for each sample."""
        whole = self._whole.contents()
        return whole and Contents.one_each(whole.digests[self._indices])

    def name(self, index: int) -> str:
        return self._whole.name(int(self._indices[index]))

    def fingerprint(self) -> str | None:
        whole = self._whole.fingerprint()
        return whole and digest_of([whole.encode(), self._indices.tobytes()])


class Paths:
    """Millions of paths in one buffer, which loader processes share without copying."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._encoded = pa.array(map(os.fsencode, paths), pa.large_binary())

    def __len__(self) -> int:
        return len(self._encoded)

    def __getitem__(self, index: int) -> str:
        return os.fsdecode(self._encoded[index].as_py())

    @cached_property
    def contents(self) -> Contents:
        digests = digest_each(lambda i: digest_of_file(self[i]), len(self), self.version)
        return Contents.one_each(digests)

    @cached_property
    def version(self) -> str:
        """Changes when a file does. It asks the disk about each, so only once."""
        return digest_of(_file_version(self[index]) for index in range(len(self)))


class LabelledFiles:
    def __init__(self, paths: Iterable[str], labels: Sequence[int], white: float | None) -> None:
        self._paths, self._labels, self._white = Paths(paths), np.array(labels, np.int64), white

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, index: int) -> Sample:
        return open_upright_rgb(self._paths[index], None, self._white), int(self._labels[index])

    def labels(self) -> Labels:
        return Labels.one_each(self._labels)

    def contents(self) -> Contents:
        return self._paths.contents

    def name(self, index: int) -> str:
        return self._paths[index]

    def fingerprint(self) -> str:
        version = f"{self._paths.version} {self._white}"
        return digest_of([version.encode(), self._labels.tobytes()])


class LabelledArrays:
    """uint8 pixels, grey or RGB, that are in memory already."""

    def __init__(self, pixels: Any, labels: Any) -> None:
        self._pixels, self._labels = np.asarray(pixels), np.asarray(labels)

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, index: int) -> Sample:
        return Image.fromarray(self._pixels[index]).convert("RGB"), int(self._labels[index])

    def labels(self) -> Labels:
        return Labels.one_each(self._labels.astype(np.int64))

    def contents(self) -> Contents:
        return self._contents

    @cached_property
    def _contents(self) -> Contents:
        digests = b"".join(digest_of_bytes(image.tobytes()) for image in self._pixels)
        return Contents.one_each(np.frombuffer(digests, "<u8"))

    def name(self, index: int) -> str:
        return f"image {index}"

    def fingerprint(self) -> str:
        return digest_of([self._pixels.tobytes(), self._labels.tobytes()])


def names_of(samples: Samples, marked: np.ndarray) -> list[str]:
    """A few, as examples."""
    return [samples.name(index) for index in np.flatnonzero(marked)[:EXAMPLES].tolist()]


def digest_of(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()[:32]


def _file_version(path: str) -> bytes:
    try:
        status = os.stat(path)
    except OSError:  # reading it will say why
        return os.fsencode(f"{path}\0")
    return os.fsencode(f"{path}\0{status.st_size}\0{status.st_mtime_ns}\0")
