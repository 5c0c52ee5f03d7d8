"""A table that gives each image its class: in one column, or in a column for each class."""

import csv
import io
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from gsbp_ray.errors import SetupError
from gsbp_ray.spec.workload import DataSpec
from gsbp_ray.workloads.data.findings import Findings
from gsbp_ray.workloads.data.folders import read_text

_LABEL_COLUMNS = (
    "label",
    "labels",
    "class",
    "class_name",
    "category",
    "target",
    "breed",
    "species",
)
_SPLIT_COLUMNS = ("split", "set", "subset", "data set")
_MARKS = {"": False, "0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
_ROWS_TO_LOOK_AT = 20

# An image's name, its class, and its split if the table has a column for that.
Row = tuple[str, str, str]


def read_label_table(
    path: str, is_image: Callable[[str], bool], spec: DataSpec, findings: Findings
) -> list[Row]:
    rows = _read_rows(path)
    hits = [
        sum(is_image(cells[column]) for _, cells in rows[:_ROWS_TO_LOOK_AT])
        for column in range(len(rows[0][1]))
    ]
    if not any(hits):
        raise SetupError(f"data.path: no column of {path} names an image that is there")
    # A class such as 3 is also the stem of 3.jpg, but images' names do not repeat.
    files = max(range(len(hits)), key=lambda c: (hits[c], len({cells[c] for _, cells in rows})))
    header = None if is_image(rows[0][1][files]) else rows.pop(0)[1]
    names = [name.lower() for name in header or ()]
    splits = next((names.index(name) for name in _SPLIT_COLUMNS if name in names), None)
    others = [column for column in range(len(hits)) if column not in (files, splits)]
    columns = _label_columns(path, header, others, [cells for _, cells in rows], spec)
    found: dict[str, Row] = {}
    for line, cells in rows:
        labels = [cells[columns[0]]]
        if header and len(columns) > 1:
            labels = [header[column] for column in columns if _MARKS[cells[column].lower()]]
        name, place = cells[files], f"line {line} of {Path(path).name}"
        labels = list(dict.fromkeys(filter(None, [*found.get(name, ())[1:2], *labels])))
        if len(labels) > 1:
            raise SetupError(
                f"data.path: by line {line} of {path}, {name} is of the classes "
                f"{' and '.join(labels)}; an image can have only one"
            )
        if not labels or name in found:
            findings.leave_out_parts(
                "the row repeats" if labels else "the row has no label", [place]
            )
        else:
            found[name] = name, labels[0], "" if splits is None else cells[splits].lower()
    return list(found.values())


def _read_rows(path: str) -> list[tuple[int, list[str]]]:
    """With their line numbers."""
    text = re.sub(r"\Asep=.$", "", read_text(path), flags=re.MULTILINE)  # a hint for Excel
    # Spreadsheets write semicolons where the comma is the decimal mark.
    delimiter = max(",;\t", key=text.lstrip().partition("\n")[0].count)
    parse = partial(csv.reader, delimiter=delimiter, skipinitialspace=True)
    lines, rows, first = io.StringIO(text).readlines(), [], 1
    try:
        for row in (reader := parse(lines)):
            if reader.line_num > first:  # a quote that is left open takes later rows for its text
                list(parse(lines[first - 1 : reader.line_num], strict=True))
            rows.append((first, [cell.strip() for cell in row]))
            first = reader.line_num + 1
    except csv.Error as error:
        raise SetupError(
            f"data.path: line {first} of {path}: {error}. Is a quote left open?"
        ) from error
    if not (rows := [(line, cells) for line, cells in rows if any(cells)]):
        raise SetupError(f"data.path: {path} is empty")
    width = max(column for column, cell in enumerate(rows[0][1]) if cell) + 1
    for line, cells in rows:
        if any(cells[width:]):
            raise SetupError(f"data.path: line {line} of {path} has more than {width} cells")
    return [(line, (cells + [""] * width)[:width]) for line, cells in rows]


def _label_columns(
    path: str, header: list[str] | None, others: list[int], rows: list[list[str]], spec: DataSpec
) -> list[int]:
    wanted = [spec.label_column.lower()] if spec.label_column else _LABEL_COLUMNS
    names = {header[column].lower(): column for column in others} if header else {}
    marks = [c for c in others if all(row[c].lower() in _MARKS for row in rows)]
    is_one_hot = header and len(others) > 1 and marks == others
    if is_one_hot and not spec.label_column and "label" not in names:
        return others
    if column := [names[name] for name in wanted if name in names][:1]:
        return column
    if spec.label_column:
        raise SetupError(
            f"data.label_column: {path} has no column {spec.label_column} of classes; found "
            f"{', '.join(header or ['no header'])}"
        )
    if others and (not header or len(others) == 1):
        return others[:1]
    advice = "name it in data.label_column" if others else "if it is unlabelled, set "
    raise SetupError(
        f"data.path: expected a column of classes in {path}; found "
        f"{', '.join(header or ['no header'])}: {advice}{'data.validation_fraction' * (not others)}"
    )
