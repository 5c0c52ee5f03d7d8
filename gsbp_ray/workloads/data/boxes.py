"""Images with annotated boxes, checked against their files and cleaned as they are gathered."""

import os
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from gsbp_ray.errors import SetupError
from gsbp_ray.spec.workload import DataSpec
from gsbp_ray.workloads.data import decoding
from gsbp_ray.workloads.data.contents import Contents
from gsbp_ray.workloads.data.decoding import UnreadableImageError
from gsbp_ray.workloads.data.findings import Findings
from gsbp_ray.workloads.data.node_cache import made_once
from gsbp_ray.workloads.data.samples import Labels, Paths, Sample, digest_of
from gsbp_ray.workloads.data.threads import map_on_all_cores

THINNEST = 0.01  # pixels; fp32 can round anything thinner to nothing
# A fraction's centre and size, taken for a corner and a size, add up to no more than this.
_LARGEST_FRACTION = 2
# The corners x1, y1, x2, y2, the label, and whether the box is ignored.
Box = tuple[float, float, float, float, int, bool]


@dataclass(frozen=True)
class Boxes:
    corners: Tensor  # (boxes, 4), in pixels
    labels: Tensor  # from 1, since 0 is the background
    ignored: Tensor  # crowds and difficult objects: not trained on, and no error to find


@dataclass(frozen=True)
class Annotated:
    path: str
    size: tuple[int, int]  # the width and height that the boxes refer to; 0 where not given
    boxes: list[Box]
    in_fractions: bool = False


class AnnotatedFiles:
    def __init__(
        self, images: Sequence[Annotated], role: str, spec: DataSpec, findings: Findings
    ) -> None:
        self._paths, self._white_level = Paths(image.path for image in images), spec.white_level
        findings.use(image.path for image in images)
        _refuse_fractions(images, role)
        headers = _read_headers(self._paths).tolist()
        frames = [_frame(*pair, spec) for pair in zip(images, headers, strict=True)]
        self._sizes = np.array([frame.size for frame in frames])
        self._turns = np.array([frame.turns for frame in frames])
        self._rows, self._ends = _cleaned(images, frames, role, findings)
        if either_way := [i.path for i, f in zip(images, frames, strict=True) if f.is_ambiguous]:
            findings.warn(
                f"{len(either_way)} {role} images, such as {either_way[0]}, are turned by an EXIF "
                "tag, and their boxes may belong to either way up. They are taken to refer to the "
                "upright image; see `gsbp inspect --sheet`, and say which with "
                "data.boxes_refer_to: upright or stored."
            )
        if spec.unreadable == "fail":
            for index in (index for index, frame in enumerate(frames) if not frame.fits):
                self[index]  # raises, with the cause

    def __len__(self) -> int:
        return len(self._paths)

    def __getitem__(self, index: int) -> Sample:
        width, height = size = tuple(self._sizes[index].tolist())
        image = decoding.open_stored_rgb(path := self._paths[index], None, self._white_level)
        image = decoding.upright(image) if self._turns[index] else image
        if image.size != size:
            raise UnreadableImageError(
                f"cannot read the image {path}: it has {image.width} x {image.height} pixels, "
                f"and was annotated at {width} x {height}"
            )
        rows = torch.tensor(self._rows[self._ends[index] : self._ends[index + 1]])
        return image, Boxes(rows[:, :4], rows[:, 4].long(), rows[:, 5].bool())

    def labels(self) -> Labels:
        owners = np.repeat(np.arange(len(self)), np.diff(self._ends))
        return Labels(owners, self._rows[:, 4].astype(np.int64) - 1)

    def contents(self) -> Contents:
        return self._paths.contents

    def name(self, index: int) -> str:
        return self._paths[index]

    def fingerprint(self) -> str:
        return digest_of(
            [self._paths.version.encode(), self._sizes.tobytes(), self._turns.tobytes()]
        )


@dataclass(frozen=True)
class _Frame:
    """The way up in which an image's boxes were drawn."""

    size: tuple[int, int]
    turns: bool = True
    fits: bool = True
    is_ambiguous: bool = False


def _frame(image: Annotated, header: list[int], spec: DataSpec) -> _Frame:
    """Some labelling tools ignore the EXIF tag. The size that they recorded may tell."""
    width, height, orientation = header
    given = image.size if min(image.size) > 0 else None
    if not orientation:
        return _Frame(given or (1, 1), fits=False)
    ways = {"upright": (height, width) if orientation > 4 else (width, height)}
    ways["stored"] = width, height
    fitting = [way for way, size in ways.items() if given in (None, size)]
    if not fitting:
        return _Frame(image.size, fits=False)
    way = spec.boxes_refer_to if spec.boxes_refer_to in fitting else fitting[0]
    # YOLO's own reader turns the image, so its labels are for that.
    is_open = orientation > 1 and len(fitting) > 1 and not image.in_fractions
    return _Frame(ways[way], way == "upright", True, is_open and not spec.boxes_refer_to)


def _read_headers(paths: Paths) -> np.ndarray:
    """Each file's stored width, height and EXIF orientation; zeros where it cannot be opened."""

    def read(index: int) -> tuple[int, int, int]:
        try:
            with decoding.opened(paths[index]) as image:
                if image.format == "TIFF":  # Pillow turns these by itself
                    return *image.size, 1
                return *image.size, decoding.orientation_of(image)
        except UnreadableImageError:
            return 0, 0, 0

    def fill(folder: Path) -> None:
        np.save(folder / "headers.npy", np.array(list(map_on_all_cores(read, len(paths))), int))

    return np.load(made_once(f"{paths.version}-headers", fill) / "headers.npy")


def _refuse_fractions(images: Sequence[Annotated], role: str) -> None:
    corners = (v for image in images if not image.in_fractions for b in image.boxes for v in b[:4])
    if 0 < max(corners, default=0) <= _LARGEST_FRACTION:
        raise SetupError(
            f"data.path: every box of the {role} set lies within {_LARGEST_FRACTION} pixels of the "
            "corner, so they are fractions of the image; this format needs them in pixels"
        )


def _cleaned(
    images: Sequence[Annotated], frames: Sequence[_Frame], role: str, findings: Findings
) -> tuple[np.ndarray, np.ndarray]:
    """The boxes as rows, and where each image's end."""
    ends, values, clipped, reversed_boxes = [0], array("f"), 0, 0
    for image, frame in zip(images, frames, strict=True):
        limits = frame.size * 2
        for *given, label, ignored in image.boxes if frame.fits else ():
            if image.in_fractions:
                given = [v * limit for v, limit in zip(given, limits, strict=True)]
            (x1, x2), (y1, y2) = sorted(given[0::2]), sorted(given[1::2])
            ordered = [x1, y1, x2, y2]
            kept = [min(max(v, 0), limit) for v, limit in zip(ordered, limits, strict=True)]
            if kept[2] - kept[0] >= THINNEST and kept[3] - kept[1] >= THINNEST:  # false for NaN
                reversed_boxes += ordered != given
                clipped += max(abs(a - b) for a, b in zip(kept, ordered, strict=True)) > THINNEST
                values.extend((*kept, label, ignored))
            else:
                reason = "the box has no area inside its image"
                findings.leave_out_parts(reason, [f"a box of {os.path.basename(image.path)}"])
        ends.append(len(values) // 6)
    if reversed_boxes:
        findings.warn(f"{reversed_boxes} {role} boxes had their corners put in order.")
    if clipped:
        findings.warn(f"{clipped} {role} boxes were clipped to their image.")
    return np.array(values, np.float32).reshape(-1, 6), np.array(ends)
