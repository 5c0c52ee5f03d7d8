"""Reads the documents of plain files and of rows, a piece at a time."""

import os
from collections.abc import Iterator
from typing import NamedTuple

from gsbp_ray.errors import SetupError
from gsbp_ray.workloads.data import rows
from gsbp_ray.workloads.data.conversations import USUAL_LAYOUTS

PLAIN = ".txt", ".md", ".rst"
_COMPRESSED = ".gz", ".bz2", ".xz", ".zst", ".zip"
TEXT_COLUMNS = "text", "content"
PIECE = 2**16  # characters


class Piece(NamedTuple):
    text: str
    ends_document: bool
    bytes_read: int  # of its file


def read_pieces(path: str, column: str | None) -> Iterator[Piece]:
    """A plain file is one document, and so is a row. A row without text gives an empty one."""
    suffix = os.path.splitext(path)[1].lower()
    if suffix in _COMPRESSED:
        raise SetupError(f"data.path: {path} is compressed; unpack it first")
    if rows.has_rows(path):
        columns = (column,) if column else TEXT_COLUMNS
        for row in rows.read_rows(path, columns):
            yield Piece(_text_of(row, columns), True, row.bytes_read)
    else:
        with rows.reading(path):
            yield from _plain(path)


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
            yield Piece(text[:cut], False, rows.bytes_read(file))
            text = text[cut:] + following
        _refuse_binary(path, text)
        yield Piece(text, True, rows.bytes_read(file))


def _refuse_binary(path: str, text: str) -> None:
    if "\0" in text:
        raise SetupError(f"data.path: {path} is not UTF-8 text: it holds zero bytes")


def _text_of(row: rows.Row, columns: tuple[str, ...]) -> str:
    value = row.value
    if isinstance(value, dict):
        if not (name := next((name for name in columns if name in value), None)):
            found = f"found {', '.join(value)[:300] or 'nothing'}"
            if columns != TEXT_COLUMNS:
                raise SetupError(
                    f"data.text_column: expected {row.place} to have {columns[0]}; {found}"
                )
            raise SetupError(
                f"data.path: expected {row.place} to have text; content; {USUAL_LAYOUTS}; {found}. "
                "Name the columns of examples as data.prompt_column and data.answer_column, or as "
                "data.messages_column. Only for documents without prompts, use data.text_column"
            )
        value = value[name]
    if not isinstance(value, str | None):
        raise SetupError(f"data.path: expected text in {row.place}; found a {type(value).__name__}")
    return rows.clean(value or "")
