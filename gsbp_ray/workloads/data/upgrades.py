"""All that is known of how runs split their data before there was a `split.npz`.

Such a run held samples out by position alone, and overlooked two ways to mark a split. It goes on
with the samples as it saw them, or it would begin to score what it has trained on.
"""

from dataclasses import replace

import numpy as np

from gsbp_ray.records.data_report import DataReport
from gsbp_ray.records.split_record import TRAINING, VALIDATION, EarlierData, SplitRecord
from gsbp_ray.spec.data_roots import DataRoots
from gsbp_ray.spec.workload import DataSpec
from gsbp_ray.workloads.data import resuming
from gsbp_ray.workloads.data.findings import Findings, printable
from gsbp_ray.workloads.data.holding_out import last_of_each_class, shuffled
from gsbp_ray.workloads.data.samples import Source
from gsbp_ray.workloads.data.sources.table import TabledImages
from gsbp_ray.workloads.data.sources.text import TextFiles, TextSplits

_OVERLOOKED_COLUMNS = "is_valid", "is_val", "is_validation", "is_train", "is_training", "is_test"


def table_source(
    spec: DataSpec, roots: DataRoots, findings: Findings, earlier: EarlierData | None
) -> Source | None:
    """Of an old run on a label table, to which a column of marks was no split. Else None."""
    if spec.name != "csv" or not _is_old(earlier):
        return None
    images = TabledImages(spec, roots, findings)
    is_overlooked = images.tables[0].split_column in _OVERLOOKED_COLUMNS
    return images.source_of(images.tables if is_overlooked else images.splits())


def text_splits(files: TextFiles, earlier: EarlierData | None) -> TextSplits | None:
    """Of an old run, to which valid.txt beside corpus.txt was a document like any. Else None."""
    if not _is_old(earlier) or files.names_its_training_split:
        return None
    return files.as_one_split()


def converted_record(source: Source, share: float, report: DataReport | None) -> SplitRecord:
    """The record that an old run would have written. It refuses data that `report` does not fit."""
    size = len(source.train)
    if source.validation is not None:
        sides = np.repeat([TRAINING, VALIDATION], [size, len(source.validation)])
    else:
        order, sides = shuffled(size), np.full(size, TRAINING)
        if labels := source.train.labels():
            order = order[~np.isin(order, last_of_each_class(labels, order, size))]
        sides[order[: max(round(share * size), 1)]] = VALIDATION
    if report:
        resuming.require_same_classes(report.classes, list(map(printable, source.classes)))
        then = report.train.samples, report.validation.samples
        if then != (now := tuple(int((sides == side).sum()) for side in (TRAINING, VALIDATION))):
            resuming.refuse(
                "it had {:,} training and {:,} validation samples, and there are now {:,} and "
                "{:,}".format(*then, *now)
            )
    return replace(resuming.record_of(source, sides), is_converted=True)


def _is_old(earlier: EarlierData | None) -> bool:
    """A converted record goes over the samples as its run first saw them."""
    return earlier is not None and (earlier.split is None or earlier.split.is_converted)
