"""Images with a CSV or TSV table of their classes: one for all, or one for each split."""

from collections import defaultdict
from pathlib import Path

from gsbp_ray.spec.data_roots import DataRoots, locate, require_allowed
from gsbp_ray.spec.workload import DataSpec
from gsbp_ray.workloads.data import folders, split_names
from gsbp_ray.workloads.data.class_names import numbers_first
from gsbp_ray.workloads.data.decoding import EXTENSIONS
from gsbp_ray.workloads.data.findings import Findings
from gsbp_ray.workloads.data.image_index import ImageIndex
from gsbp_ray.workloads.data.label_table import LabelTable, Row, read_label_table
from gsbp_ray.workloads.data.samples import Source
from gsbp_ray.workloads.data.sources.labelled import labelled_source


def open_table(spec: DataSpec, roots: DataRoots, findings: Findings) -> Source:
    images = TabledImages(spec, roots, findings)
    return images.source_of(images.splits())


class TabledImages:
    """The images of a spec, and the tables that it uses."""

    def __init__(self, spec: DataSpec, roots: DataRoots, findings: Findings) -> None:
        assert spec.path is not None
        self._spec, self._findings = spec, findings
        place = locate("data.path", spec.path, roots)
        folder = require_allowed(place.parent, roots) if place.is_file() else place
        findings.cover(folder, "no row that is used gives this image a class")
        self._index = ImageIndex(folders.files_under(folder, EXTENSIONS, roots), folder, spec)
        paths = [str(place)] if place.is_file() else _find_tables(folder, spec, roots, findings)
        findings.use(paths)
        self.tables = [read_label_table(path, self._index.has, spec, findings) for path in paths]

    def splits(self) -> list[LabelTable]:
        """The rows to train on, and then any to validate on."""
        if len(self.tables) > 1:
            return self.tables
        [table] = self.tables
        parts = _by_column(table.rows, self._spec, self._findings)
        return [table._replace(rows=rows) for rows in parts]

    def source_of(self, splits: list[LabelTable]) -> Source:
        paths = self._index.find_all([(s.path, [row.image for row in s.rows]) for s in splits])
        train, *others = (
            [(path, row.label) for path, row in zip(found, split.rows, strict=True)]
            for found, split in zip(paths, splits, strict=True)
        )
        validation = next(iter(others), None)
        return labelled_source(train, validation, self._spec, self._findings, numbers_first)


def _find_tables(folder: Path, spec: DataSpec, roots: DataRoots, findings: Findings) -> list[str]:
    if not (found := [*folders.files_under(folder, (".csv", ".tsv"), roots)]):
        raise folders.wrong_layout(folder, "images, and a .csv file with their classes")
    if len(found) == 1:
        return found
    chosen = split_names.choose_files(found, folder, spec, findings)
    used = split_names.one_file_each(chosen, "table", "Give the right one's path.")
    for unused in {Path(t).parent for t in found} - {Path(t).parent for t in used} - {folder}:
        findings.leave_out(unused, split_names.unused_split(unused.name))
    return used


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
