"""Reads the rows of JSON Lines, JSON, CSV and Parquet files, also compressed ones."""

import csv
import io
import json
import os
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager
from itertools import chain, islice
from typing import IO, Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from gsbp_ray.errors import SetupError

JSON_LINES, JSON, PARQUET = (".jsonl", ".ndjson"), (".json",), (".parquet",)
TABLES = ".csv", ".tsv"
EXTENSIONS = JSON_LINES + JSON + PARQUET + TABLES
_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".xz": None, ".zip": None}
COMPRESSED = tuple(_CODECS)
MOST_BYTES_IN_A_ROW = 2**26
MOST_BYTES_IN_A_LIST = 2**30  # which is read whole
UNREAD: Any = object()  # in place of a column's value


class Row(NamedTuple):
    value: Any
    place: str
    bytes_read: int  # of its file


def split_name(path: str) -> tuple[str, str, str]:
    """Such as "train", ".jsonl" and ".gz". The suffixes are in lower case."""
    stem, last = os.path.splitext(path)
    if last.lower() not in COMPRESSED:
        return stem, last.lower(), ""
    stem, kind = os.path.splitext(stem)
    return stem, kind.lower(), last.lower()


def kind_of(path: str) -> str:
    return split_name(path)[1]


def has_rows(path: str) -> bool:
    return kind_of(path) in EXTENSIONS


@contextmanager
def opened(path: str) -> Iterator[tuple[IO[str], Callable[[], int]]]:
    """A text file, and what tells how many of its stored bytes have been read."""
    _, kind, packing = split_name(path)
    if packing and (not _CODECS[packing] or kind in PARQUET):
        raise SetupError(f"data.path: {path} is compressed; unpack it first")
    try:
        with open(path, "rb") as stored:
            content = pa.input_stream(stored, _CODECS[packing]) if packing else stored
            with io.TextIOWrapper(content, "utf-8-sig") as file:
                yield file, stored.tell
    except UnicodeError as error:
        raise SetupError(f"data.path: {path} is not UTF-8 text: {error}") from error
    except OSError as error:
        if error.errno:
            raise
        raise SetupError(f"data.path: cannot unpack {path}: {error}") from error


def read_rows(path: str, is_wanted: Callable[[str], bool]) -> Generator[Row, None, None]:
    """Of a Parquet file, the columns that are not wanted hold `UNREAD`."""
    if path.lower().endswith(PARQUET):
        yield from _parquet(path, is_wanted)
        return
    read = _table if kind_of(path) in TABLES else _json_list if _is_a_list(path) else _json_lines
    with opened(path) as (file, bytes_read):
        yield from read(path, file, bytes_read)


def first_row(path: str) -> Any:
    """For its columns' names. None if there is no row."""
    with closing(read_rows(path, lambda _: False)) as all_rows:
        return next((row.value for row in all_rows), None)


def _is_a_list(path: str) -> bool:
    """Many tools save JSON Lines under .json too."""
    if kind_of(path) not in JSON:
        return False
    with opened(path) as (file, _):
        return file.read(4096).lstrip().startswith("[")


def clean(text: str) -> str:
    """JSON can spell half of a surrogate pair, as where a tool has cut an emoji in two."""
    return text.encode(errors="replace").decode().replace("\r\n", "\n")


def _json_lines(path: str, file: IO[str], bytes_read: Callable[[], int]) -> Iterator[Row]:
    for number, line in enumerate(iter(lambda: file.readline(MOST_BYTES_IN_A_ROW), ""), 1):
        place = f"line {number} of {path}"
        if len(line) == MOST_BYTES_IN_A_ROW:
            raise SetupError(f"data.path: {place} is over {MOST_BYTES_IN_A_ROW:,} characters")
        if line.strip() == "{":
            raise SetupError(f"data.path: expected {path} to be a list, or one object on each line")
        if line.strip():
            yield Row(_parse(line.rstrip(), place), place, bytes_read())


def _json_list(path: str, file: IO[str], bytes_read: Callable[[], int]) -> Iterator[Row]:
    limit, size = MOST_BYTES_IN_A_LIST, os.path.getsize(path)
    pieces = islice(iter(lambda: file.read(2**20), ""), limit // 2**20 + 1)
    if size > limit or len(text := "".join(pieces)) > limit:
        raise SetupError(f"data.path: {path} is one list of over 1 GiB; save it as JSON Lines")
    values = _parse(text, path)
    for number, value in enumerate(values, 1):
        yield Row(value, f"row {number} of {path}", size * number // len(values))


def _table(path: str, file: IO[str], bytes_read: Callable[[], int]) -> Iterator[Row]:
    lines = iter(lambda: file.readline(MOST_BYTES_IN_A_ROW), "")
    header = next((line for line in lines if line.strip() and line[:4] != "sep="), "")
    csv.field_size_limit(MOST_BYTES_IN_A_ROW)
    # Spreadsheets write semicolons where the comma is the decimal mark.
    reader = csv.reader(
        chain([header], lines), delimiter=max(",;\t", key=header.count), strict=True
    )
    number = 0
    try:
        names = [name.strip() for name in next(reader, [])]
        if twice := [name for name in names if name and names.count(name) > 1]:
            raise SetupError(f"data.path: {path} has two columns named {twice[0][:100]}")
        for number, cells in enumerate(filter(any, reader), 1):
            place = f"row {number} of {path}"
            if len(cells) < len(names) or any(cells[len(names) :]):
                raise SetupError(f"data.path: {place} has {len(cells)} cells, and not {len(names)}")
            yield Row(dict(zip(names, cells, strict=False)), place, bytes_read())
    except csv.Error as error:
        raise SetupError(
            f"data.path: row {number + 1} of {path}: {error}. Is a quote left open?"
        ) from error


def _parse(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        cause = str(error) if "\n" in text else str(error).replace("line 1 column", "column")
        raise SetupError(f"data.path: {place} is not JSON: {cause}") from error


def _parquet(path: str, is_wanted: Callable[[str], bool]) -> Iterator[Row]:
    try:
        with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            unread, done = dict.fromkeys(file.schema_arrow.names, UNREAD), 0
            bytes_per_row = os.path.getsize(path) / max(file.metadata.num_rows, 1)
            for batch in file.iter_batches(256, columns=list(filter(is_wanted, unread))):
                for value in batch.to_pylist():
                    done += 1
                    yield Row(unread | value, f"row {done} of {path}", int(done * bytes_per_row))
    except (pa.ArrowException, UnicodeError) as error:
        raise SetupError(f"data.path: cannot read {path} as Parquet: {error}") from error
