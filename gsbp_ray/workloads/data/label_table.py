"""A table that gives each image its class: in one column, or in a column for each class."""

import csv
import io
import re
from collections.abc import Callable
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from gsbp_ray.errors import SetupError
from gsbp_ray.spec.workload import DataSpec
from gsbp_ray.workloads.data.class_names import class_key, tidy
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
_MARKS = dict.fromkeys(("", "0", "0.0", "false"), False) | dict.fromkeys(("1", "1.0", "true"), True)
# Columns of marks, each with the split that it marks, and the split of the other rows.
_FLAG_COLUMNS = {
    **dict.fromkeys(("is_valid", "is_val", "is_validation"), ("valid", "train")),
    **dict.fromkeys(("is_train", "is_training"), ("train", "valid")),
    "is_test": ("test", "train"),
}
# What pandas, R, Excel and databases write for no value.
_MISSING = "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "\\N"
_UNNAMED = "", "Unnamed: 0"
_ROWS_TO_LOOK_AT = 20

_Lines = list[tuple[int, list[str]]]  # rows, with their line numbers


class Row(NamedTuple):
    image: str
    label: str
    split: str  # empty unless the table has a column for that


class LabelTable(NamedTuple):
    path: str
    rows: list[Row]
    split_column: str | None


def read_label_table(
    path: str, is_image: Callable[[str], bool], spec: DataSpec, findings: Findings
) -> LabelTable:
    rows = _same_width(path, _without_title(path, _read_rows(path), is_image, spec, findings))
    hits = [
        sum(is_image(cells[column]) for _, cells in rows[:_ROWS_TO_LOOK_AT])
        for column in range(len(rows[0][1]))
    ]
    if not any(hits):
        raise SetupError(f"data.path: no column of {path} names an image that is there")
    # A class such as 3 is also the stem of 3.jpg, but images' names do not repeat.
    # So is a row's number, which pandas writes in a column without a name.
    is_named = [cell not in _UNNAMED for cell in rows[0][1]]
    distinct = [len({cells[c] for _, cells in rows}) for c in range(len(hits))]
    files = max(range(len(hits)), key=lambda c: (is_named[c] and hits[c], hits[c], distinct[c]))
    header = None if is_image(rows[0][1][files]) else list(map(tidy, rows.pop(0)[1]))
    names = [name.lower() for name in header or ()]
    split_names = (n for n in (*_SPLIT_COLUMNS, *_FLAG_COLUMNS) if n != _asked_for(spec))
    split_column = next((name for name in split_names if name in names), None)
    splits = names.index(split_column) if split_column else None
    flagged = _FLAG_COLUMNS.get(split_column or "")
    others = [column for column in range(len(hits)) if column not in (files, splits)]
    others = [column for column in others if is_named[column] or not header] or others
    columns = _label_columns(path, header, others, [cells for _, cells in rows], spec)
    found: dict[str, Row] = {}
    for line, cells in rows:
        labels = ["" if cells[columns[0]] in _MISSING else tidy(cells[columns[0]])]
        if header and len(columns) > 1:
            labels = [header[column] for column in columns if _MARKS.get(cells[column].lower())]
        name, place = cells[files], f"line {line} of {Path(path).name}"
        labels = [found[name].label, *labels] if name in found else labels
        labels = list({class_key(label, spec): label for label in labels if label}.values())
        if len(labels) > 1:
            advice = ". If one column holds the classes, name it in data.label_column"
            raise SetupError(
                f"data.path: by line {line} of {path}, {name} is of the classes "
                f"{' and '.join(labels)}; an image can have only one{advice * (len(columns) > 1)}"
            )
        split = "" if splits is None else tidy(cells[splits]).lower()
        if flagged and (split not in _MARKS):
            raise SetupError(f"data.path: expected true or false in {place}; found {split}")
        if not labels or name in found:
            findings.leave_out_parts(
                "the row repeats" if labels else "the row has no label", [place]
            )
        else:
            split = flagged[not _MARKS[split]] if flagged else split
            found[name] = Row(name, labels[0], split)
    return LabelTable(path, list(found.values()), split_column)


def _asked_for(spec: DataSpec) -> str:
    return tidy(spec.label_column or "").lower()


def _without_title(
    path: str, rows: _Lines, is_image: Callable[[str], bool], spec: DataSpec, findings: Findings
) -> _Lines:
    """The header has a column's usual name, or else is the first row of more than one cell."""
    above = list(takewhile(lambda row: not any(map(is_image, row[1])), rows[:_ROWS_TO_LOOK_AT]))
    known = {*_LABEL_COLUMNS, _asked_for(spec)} - {""}
    named = [i for i, (_, cells) in enumerate(above) if known & {tidy(c).lower() for c in cells}]
    wide = [i for i, (_, cells) in enumerate(rows[: len(above) + 1]) if any(cells[1:])]
    start = next(iter([*(i for i in named if i in wide), *wide]), 0)
    for line, cells in rows[:start]:
        place = f"line {line} of {Path(path).name}: {cells[0][:40]}"
        findings.leave_out_parts("the line is a title above the table", [place])
    return rows[start:]


def _read_rows(path: str) -> _Lines:
    text = re.sub(r"\Asep=.$", "", read_text(path), flags=re.MULTILINE)  # a hint for Excel
    # Spreadsheets write semicolons where the comma is the decimal mark.
    top = text.lstrip().split("\n", _ROWS_TO_LOOK_AT)[:_ROWS_TO_LOOK_AT]
    delimiter = max(",;\t", key=lambda d: (sum(d in line for line in top), top[0].count(d)))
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
    return rows


def _same_width(path: str, rows: _Lines) -> _Lines:
    width = max(column for column, cell in enumerate(rows[0][1]) if cell) + 1
    for line, cells in rows:
        if any(cells[width:]):
            raise SetupError(f"data.path: line {line} of {path} has more than {width} cells")
    return [(line, (cells + [""] * width)[:width]) for line, cells in rows]


def _label_columns(
    path: str, header: list[str] | None, others: list[int], rows: list[list[str]], spec: DataSpec
) -> list[int]:
    wanted = [_asked_for(spec)] if spec.label_column else _LABEL_COLUMNS
    names = {header[column].lower(): column for column in others} if header else {}
    filled = [c for c in others if any(row[c] for row in rows)]
    are_marks = all(row[c].lower() in _MARKS or row[c] in _MISSING for row in rows for c in others)
    # Beside empty notes, one column of 0 and 1 is a class, and not a mark.
    is_binary = len(filled) == 1 and len({row[filled[0]] for row in rows} - {""}) > 1
    is_one_hot = header and len(others) > 1 and are_marks and not is_binary
    # Roboflow's columns are all classes, even one that is called target.
    if is_one_hot and not spec.label_column and Path(path).name == "_classes.csv":
        return others
    if column := [names[name] for name in wanted if name in names][:1]:
        return column
    if is_one_hot and not spec.label_column:
        return others
    others = filled or others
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
