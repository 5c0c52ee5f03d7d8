"""Reads the documents of text, JSON Lines and Parquet files, a piece at a time."""

import json
import os
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from gsbp_ray.errors import SetupError

PLAIN, JSON_LINES, PARQUET = (".txt", ".md", ".rst"), (".jsonl", ".ndjson"), (".parquet",)
EXTENSIONS = PLAIN + JSON_LINES + PARQUET
_COMPRESSED = ".gz", ".bz2", ".xz", ".zst", ".zip"
TEXT_COLUMNS = "text", "content"
PIECE = 2**16  # characters
MOST_BYTES_IN_A_ROW = 2**26


class Piece(NamedTuple):
    text: str
    ends_document: bool
    bytes_read: int  # of its file


def read_pieces(path: str, column: str | None) -> Iterator[Piece]:
    """A plain file is one document, and so is a row. A row without text gives an empty one."""
    suffix = os.path.splitext(path)[1].lower()
    if suffix in _COMPRESSED:
        raise SetupError(f"data.path: {path} is compressed; unpack it first")
    try:
        if suffix in JSON_LINES + PARQUET:
            for text, done in (_parquet if suffix in PARQUET else _json_lines)(path, column):
                yield Piece(text.replace("\r\n", "\n"), True, done)
        else:
            yield from _plain(path)
    except UnicodeError as error:
        raise SetupError(f"data.path: {path} is not UTF-8 text: {error}") from error
    except pa.ArrowException as error:
        raise SetupError(f"data.path: cannot read {path} as Parquet: {error}") from error


def _plain(path: str) -> Iterator[Piece]:
    """Cut between two words, where tokenizers cut too."""
    with open(path, encoding="utf-8-sig") as file:
        text = file.read(PIECE)
        while following := file.read(PIECE):
            _refuse_binary(path, text)
            cut = text.rfind(" ", len(text) // 2)
            while cut > 0 and text[cut - 1].isspace():
                cut -= 1
            cut = cut if cut > 0 else len(text)
            yield Piece(text[:cut], False, _bytes_read(file))
            text = text[cut:] + following
        _refuse_binary(path, text)
        yield Piece(text, True, _bytes_read(file))


def _refuse_binary(path: str, text: str) -> None:
    if "\0" in text:
        raise SetupError(f"data.path: {path} is not UTF-8 text: it holds zero bytes")


def _json_lines(path: str, column: str | None) -> Iterator[tuple[str, int]]:
    with open(path, encoding="utf-8-sig") as file:
        for number, line in enumerate(iter(lambda: file.readline(MOST_BYTES_IN_A_ROW), ""), 1):
            place = f"line {number} of {path}"
            if len(line) == MOST_BYTES_IN_A_ROW:
                raise SetupError(f"data.path: {place} is over {MOST_BYTES_IN_A_ROW:,} characters")
            if not line.strip():
                continue
            try:
                row = json.loads(line)
            except (ValueError, RecursionError) as error:
                raise SetupError(f"data.path: {place} is not JSON: {error}") from error
            if isinstance(row, dict):
                row = row[_choose(list(row), column, place)]
            yield _as_text(row, place), _bytes_read(file)


def _parquet(path: str, column: str | None) -> Iterator[tuple[str, int]]:
    with pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        name, done = _choose(file.schema_arrow.names, column, path), 0
        bytes_per_row = os.path.getsize(path) / max(file.metadata.num_rows, 1)
        for batch in file.iter_batches(256, columns=[name]):
            for value in batch.column(0).to_pylist():
                done += 1
                yield _as_text(value, f"row {done} of {path}"), int(done * bytes_per_row)


def _choose(names: Sequence[str], column: str | None, place: str) -> str:
    for name in [column] if column else TEXT_COLUMNS:
        if name in names:
            return name
    raise SetupError(
        f"data.text_column: expected {place} to have {column or ' or '.join(TEXT_COLUMNS)}; "
        f"found {', '.join(names) or 'nothing'}"
    )


def _as_text(value: Any, place: str) -> str:
    if not isinstance(value, str | None):
        raise SetupError(f"data.path: expected text in {place}; found a {type(value).__name__}")
    # JSON can spell half of a surrogate pair, as where a tool has cut an emoji in two.
    return (value or "").encode(errors="replace").decode()


def _bytes_read(file: IO[str]) -> int:
    return os.lseek(file.fileno(), 0, os.SEEK_CUR)
