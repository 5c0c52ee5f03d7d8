"""Tells samples by their content, whatever their files are called."""

import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gsbp_ray.workloads.data.node_cache import made_once
from gsbp_ray.workloads.data.progress import progress
from gsbp_ray.workloads.data.threads import map_on_all_cores


class Contents(NamedTuple):
    """One entry for each image, or for each document that a sequence of text overlaps."""

    samples: np.ndarray
    digests: np.ndarray
    is_copy: np.ndarray  # of an earlier image or document

    @classmethod
    def one_each(cls, digests: np.ndarray) -> "Contents":
        return cls(np.arange(len(digests)), digests, are_copies(digests))

    def marked(self, entries: np.ndarray, count: int) -> np.ndarray:
        """Which of the `count` samples have any of these entries."""
        return np.bincount(self.samples[entries], minlength=count) > 0


def are_copies(digests: np.ndarray) -> np.ndarray:
    found = np.ones(len(digests), bool)
    found[np.unique(digests, return_index=True)[1]] = False
    return found


def digest_each(digest: Callable[[int], bytes], count: int, version: str) -> np.ndarray:
    """Once on each node for each `version` of the samples."""

    def fill(folder: Path) -> None:
        with (folder / "digests").open("wb") as file, progress("Reading the data", count) as show:
            for done, own in enumerate(map_on_all_cores(digest, count)):
                file.write(own[:8])
                show(done)

    return np.fromfile(made_once(f"{version}-contents", fill) / "digests", "<u8")


def digest_of_file(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").digest()
    except OSError:  # decoding it will say why
        return digest_of_bytes(os.fsencode(path))


def digest_of_bytes(content: bytes) -> bytes:
    return hashlib.sha256(content).digest()[:8]
