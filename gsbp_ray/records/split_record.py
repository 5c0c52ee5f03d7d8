"""The data that a run began with, and which side each sample took. See docs/formats.md."""

import io
import zipfile
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gsbp_ray.errors import SetupError
from gsbp_ray.records.data_report import DataReport

SPLIT_FORMAT = 1
UNUSED, TRAINING, VALIDATION = range(3)


@dataclass(frozen=True)
class SplitRecord:
    """Its arrays go over the source's training samples, and then over its validation samples."""

    classes: list[str]
    identity: str  # a digest of all samples and labels, in their order
    sides: np.ndarray
    # A digest of each sample, and one of its labels. Empty where samples cannot be told apart.
    digests: np.ndarray
    labels: np.ndarray
    is_converted: bool = False  # from a run that began before there were such records

    def as_bytes(self) -> bytes:
        file = io.BytesIO()
        np.savez_compressed(file, format=SPLIT_FORMAT, **vars(self))
        return file.getvalue()

    @classmethod
    def parse(cls, content: bytes, path: str) -> "SplitRecord":
        try:
            with np.load(io.BytesIO(content)) as file:
                if (stored := int(file["format"])) <= SPLIT_FORMAT:
                    about = file["classes"].tolist(), str(file["identity"])
                    arrays = file["sides"], file["digests"], file["labels"]
                    return cls(*about, *arrays, bool(file["is_converted"]))
        except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
            raise SetupError(f"{path} is damaged: {error}") from error
        raise SetupError(
            f"{path} has format {stored}, and this release of gsbp-ray reads format {SPLIT_FORMAT}"
        )


class EarlierData(NamedTuple):
    """What a run that has trained knows of its data. An older release left at most a report."""

    split: SplitRecord | None
    report: DataReport | None
