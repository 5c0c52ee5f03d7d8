"""Reads the documents of plain files and of rows, a piece at a time."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from gsbp_ray.errors import SetupError
from gsbp_ray.workloads.data import rows
from gsbp_ray.workloads.data.conversations import USUAL_LAYOUTS

PLAIN = ".txt", ".md", ".rst"
TEXT_COLUMNS = "text", "content"
PIECE = 2**16  # characters
_JSON_CHATS = re.compile(
    r'\s*\[?\s*\{\s*"[^\n]*?(?<=")(messages|conversations?|prompt|instruction|question)"\s*:', re.I
)


class Piece(NamedTuple):
    text: str
    ends_document: bool
    bytes_read: int  # of its file


def read_pieces(path: str, column: str | None) -> Iterator[Piece]:
    """A plain file is one document, and so is a row. A row without text gives an empty one."""
    if rows.has_rows(path):
        columns = (column,) if column else TEXT_COLUMNS
        for row in rows.read_rows(path, columns.__contains__):
            yield Piece(_text_of(row, columns), True, row.bytes_read)
    else:
        yield from _plain(path)


def _plain(path: str) -> Iterator[Piece]:
    """Cut between two words, where tokenizers cut too."""
    with rows.opened(path) as (file, bytes_read):
        if _JSON_CHATS.match(text := file.read(PIECE)):
            raise SetupError(
                f"data.path: {path} holds examples in JSON, and not prose: give it the suffix "
                f"{'.json' if text.lstrip()[0] == '[' else '.jsonl'}"
            )
        while following := file.read(PIECE):
            _refuse_binary(path, text)
            cut = text.rfind(" ", len(text) // 2)
            while cut > 0 and text[cut - 1].isspace():
                cut -= 1
            cut = cut if cut > 0 else len(text)
            yield Piece(text[:cut], False, bytes_read())
            text = text[cut:] + following
        _refuse_binary(path, text)
        yield Piece(text, True, bytes_read())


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


def has_text_column(path: str, column: str | None) -> bool:
    names = rows.first_row(path) or ()
    return any(name in names for name in ([column] if column else TEXT_COLUMNS))
