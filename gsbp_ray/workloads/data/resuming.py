"""Keeps each sample of a resumed run on its side, or refuses data that have changed too much."""

from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from gsbp_ray.errors import SetupError
from gsbp_ray.records.split_record import TRAINING, UNUSED, VALIDATION, SplitRecord
from gsbp_ray.workloads.data.contents import are_copies
from gsbp_ray.workloads.data.findings import printable
from gsbp_ray.workloads.data.samples import Source, digest_of

# Beyond this share of a side, the run would be another one, or a disk is not all there.
MOST_LOST = 0.1
_NAMES_SHOWN = 5
_CHANGED = "the data have changed since the run began"


def record_of(source: Source, sides: np.ndarray) -> SplitRecord:
    parts, digests = [], [np.zeros(0, "<u8")]
    labels: list[np.ndarray] = [np.zeros(0)]
    for samples in source.splits():
        contents, own = samples.contents(), samples.labels()
        parts += [f"{len(samples)} ".encode(), contents.digests.tobytes() if contents else b""]
        if contents and own:
            digests.append(contents.digests)
            labels.append(np.bincount(own.samples, (own.classes + 1.0) ** 2, len(samples)))
    identity = digest_of([*parts, (all_labels := np.concatenate(labels)).tobytes()])
    arrays = sides.astype(np.uint8), np.concatenate(digests), all_labels
    return SplitRecord(list(map(printable, source.classes)), identity, *arrays)


def keep_sides(source: Source, then: SplitRecord) -> tuple[np.ndarray, str | None]:
    """Each sample's side, and what has changed since the run began."""
    now = record_of(source, then.sides)
    require_same_classes(then.classes, now.classes)
    if now.identity == then.identity:
        return then.sides, None
    if not (len(now.digests) and len(then.digests)):
        refuse(
            "their tokens or their number of samples differ, and the samples that were held out "
            "cannot be told from the others"
        )
    trained = then.digests[then.sides == TRAINING]
    scored = np.setdiff1d(then.digests[then.sides == VALIDATION], trained)
    is_held, is_given = (
        np.isin(now.digests, scored),
        np.arange(len(now.digests)) >= len(source.train),
    )
    sides = np.where(is_held | is_given, UNUSED, TRAINING)
    in_one_split = np.flatnonzero(is_held & (is_given == (is_held & is_given).any()))
    sides[in_one_split[~are_copies(now.digests[in_one_split])]] = VALIDATION
    return sides, _describe_changes(then, now, sides, is_given)


def _describe_changes(
    then: SplitRecord, now: SplitRecord, sides: np.ndarray, is_given: np.ndarray
) -> str | None:
    changes = []
    for side, role in {TRAINING: "training", VALIDATION: "validation"}.items():
        before = then.sides == side
        kept = np.isin(then.digests[before], now.digests[sides == side])
        labelled = np.isin(_with_labels(then)[before], _with_labels(now)[sides == side])
        counts = {"that are gone or changed": ~kept, "with other labels": kept & ~labelled}
        lost = [
            f"{role} images {how}: {n.sum():,} of {len(n):,}"
            for how, n in counts.items()
            if n.any()
        ]
        if not kept.any() or (~labelled).sum() > max(MOST_LOST * len(kept), 1):
            refuse("; ".join(lost))
        changes += lost
    is_new = ~np.isin(now.digests, then.digests)
    if count := (is_new & ~is_given).sum():
        changes.append(f"new or changed training images: {count:,}")
    if count := (is_given & ~np.isin(now.digests, then.digests[then.sides != TRAINING])).sum():
        changes.append(f"new validation images, which are not scored: {count:,}")
    listed = "; ".join(changes)
    return f"{_CHANGED}, and no image has changed sides; {listed}" if changes else None


def _with_labels(record: SplitRecord) -> np.ndarray:
    return record.digests + record.labels.astype(np.uint64)


def require_same_classes(then: Sequence[str], now: Sequence[str]) -> None:
    changes = {"are gone": set(then) - set(now), "are new": set(now) - set(then)}
    if list(then) != list(now):
        listed = (
            f"classes that {how}: {', '.join(sorted(names)[:_NAMES_SHOWN])}"
            for how, names in changes.items()
            if names
        )
        refuse("; ".join(listed) or "the classes come in another order")


def refuse(change: str) -> NoReturn:
    raise SetupError(
        f"data: {_CHANGED}; {change}. Its checkpoints and models are kept. "
        "Put the data back and resume it, or post a new job"
    )
