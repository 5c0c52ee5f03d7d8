"""Reads the rows of JSON Lines, JSON and Parquet files."""

import json
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from gsbp_ray.errors import SetupError

JSON_LINES, JSON, PARQUET = (".jsonl", ".ndjson"), (".json",), (".parquet",)
EXTENSIONS = JSON_LINES + JSON + PARQUET
MOST_BYTES_IN_A_ROW = 2**26
MOST_BYTES_IN_A_LIST = 2**30  # which is read whole


class Row(NamedTuple):
    value: Any
    place: str
    bytes_read: int  # of its file


def has_rows(path: str) -> bool:
    return path.lower().endswith(EXTENSIONS)


@contextmanager
def reading(path: str) -> Iterator[None]:
    try:
        yield
    except UnicodeError as error:
        raise SetupError(f"data.path: {path} is not UTF-8 text: {error}") from error
    except pa.ArrowException as error:
        raise SetupError(f"data.path: cannot read {path} as Parquet: {error}") from error


def read_rows(path: str, columns: Collection[str]) -> Iterator[Row]:
    """Of a Parquet file, only these columns are read. The others are there, and hold None."""
    with reading(path):
        if path.lower().endswith(PARQUET):
            yield from _parquet(path, columns)
            return
        with open(path, encoding="utf-8-sig") as file:
            # Many tools save JSON Lines under .json too.
            is_list = path.lower().endswith(JSON) and file.read(4096).lstrip().startswith("[")
            file.seek(0)
            yield from (_json_list if is_list else _json_lines)(path, file)


def clean(text: str) -> str:
    """JSON can spell half of a surrogate pair, as where a tool has cut an emoji in two."""
    return text.encode(errors="replace").decode().replace("\r\n", "\n")


def bytes_read(file: IO[str]) -> int:
    return os.lseek(file.fileno(), 0, os.SEEK_CUR)


def _json_lines(path: str, file: IO[str]) -> Iterator[Row]:
    for number, line in enumerate(iter(lambda: file.readline(MOST_BYTES_IN_A_ROW), ""), 1):
        place = f"line {number} of {path}"
        if len(line) == MOST_BYTES_IN_A_ROW:
            raise SetupError(f"data.path: {place} is over {MOST_BYTES_IN_A_ROW:,} characters")
        if line.strip() == "{":
            raise SetupError(f"data.path: expected {path} to be a list, or one object on each line")
        if line.strip():
            yield Row(_parse(line, place), place, bytes_read(file))


def _json_list(path: str, file: IO[str]) -> Iterator[Row]:
    if (size := os.path.getsize(path)) > MOST_BYTES_IN_A_LIST:
        raise SetupError(f"data.path: {path} is one list of over 1 GiB; save it as JSON Lines")
    values = _parse(file.read(), path)
    for number, value in enumerate(values, 1):
        yield Row(value, f"row {number} of {path}", size * number // len(values))


def _parse(text: str, place: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise SetupError(f"data.path: {place} is not JSON: {error}") from error


def _parquet(path: str, columns: Collection[str]) -> Iterator[Row]:
    with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        unread, done = dict.fromkeys(file.schema_arrow.names), 0
        bytes_per_row = os.path.getsize(path) / max(file.metadata.num_rows, 1)
        for batch in file.iter_batches(256, columns=[name for name in unread if name in columns]):
            for value in batch.to_pylist():
                done += 1
                yield Row(unread | value, f"row {done} of {path}", int(done * bytes_per_row))
