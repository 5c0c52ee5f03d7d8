"""Images with a CSV or TSV table of their classes: one for all, or one for each split."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from gsbp_ray.spec.data_roots import DataRoots, locate, require_allowed
from gsbp_ray.spec.workload import DataSpec
from gsbp_ray.workloads.data import folders, split_names
from gsbp_ray.workloads.data.class_names import numbers_first
from gsbp_ray.workloads.data.decoding import EXTENSIONS
from gsbp_ray.workloads.data.findings import Findings
from gsbp_ray.workloads.data.image_index import ImageIndex
from gsbp_ray.workloads.data.label_table import Row, read_label_table
from gsbp_ray.workloads.data.samples import Source
from gsbp_ray.workloads.data.sources.labelled import labelled_source


def open_table(spec: DataSpec, roots: DataRoots, findings: Findings) -> Source:
    assert spec.path is not None
    place = locate("data.path", spec.path, roots)
    folder = require_allowed(place.parent, roots) if place.is_file() else place
    findings.cover(folder, "no row that is used gives this image a class")
    index = ImageIndex(folders.files_under(folder, EXTENSIONS, roots), folder, spec)
    tables = (
        [str(place)] if place.is_file() else [*folders.files_under(folder, (".csv", ".tsv"), roots)]
    )
    if not tables:
        raise folders.wrong_layout(folder, "images, and a .csv file with their classes")
    if len(tables) > 1:
        chosen = split_names.choose_files(tables, folder, spec, findings)
        all_tables = tables
        tables = split_names.one_file_each(chosen, "table", "Give the right one's path.")
        for unused in {Path(t).parent for t in all_tables} - {Path(t).parent for t in tables}:
            if unused != folder:
                findings.leave_out(unused, split_names.unused_split(unused.name))
    findings.use(tables)
    read = [(table, read_label_table(table, index.has, spec, findings)) for table in tables]

    def source_of(splits: list[tuple[str, list[Row]]]) -> Source:
        paths = index.find_all([(table, [row.image for row in rows]) for table, rows in splits])
        train, *validation = (
            [(path, row.label) for path, row in zip(found, rows, strict=True)]
            for found, (_, rows) in zip(paths, splits, strict=True)
        )
        return labelled_source(train, next(iter(validation), None), spec, findings, numbers_first)

    if len(read) > 1:
        return source_of(read)
    [(table, rows)] = read
    source = source_of([(table, own) for own in _by_column(rows, spec, findings)])
    return (
        replace(source, pooled=lambda: source_of(read)) if any(r.by_flag for r in rows) else source
    )


def _by_column(rows: list[Row], spec: DataSpec, findings: Findings) -> list[list[Row]]:
    splits = defaultdict(list)
    for row in rows:
        splits[row.split].append(row)
    if splits.keys() <= {""}:
        folders.refuse_splits_of_a_file(spec)
        return [rows]
    chosen = [split for split in split_names.choose_splits(splits, spec) if split]
    for name, split in splits.items():
        if not any(split is other for other in chosen):
            reason = split_names.unused_split(f"the split {name!r}").replace("it is", "the row is")
            findings.leave_out_parts(reason, (row.image for row in split), len(split))
    return chosen
