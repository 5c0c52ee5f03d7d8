"""Chat and instruction examples, each one sample. They are tokenised once on each node."""

import json
import os
import struct
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from gsbp_ray.errors import SetupError
from gsbp_ray.spec.workload import DataSpec
from gsbp_ray.workloads.data import conversations, rows
from gsbp_ray.workloads.data.contents import Contents, digest_of_bytes
from gsbp_ray.workloads.data.findings import EXAMPLES, Findings
from gsbp_ray.workloads.data.node_cache import made_once
from gsbp_ray.workloads.data.progress import progress
from gsbp_ray.workloads.data.samples import Paths, Sample, digest_of
from gsbp_ray.workloads.models.chat_template import render_conversation, tokenize_chats
from gsbp_ray.workloads.models.tokenizers import Chat, Tokenizer, in_batches

_COUNTS = "start", "length", "scored", "file", "row"
_EXAMPLE = np.dtype([*((name, "<i8") for name in _COUNTS), ("digest", "<u8")])


class Examples:
    """Those that have an answer, and fit `longest` tokens."""

    def __init__(
        self, files: list[str], spec: DataSpec, tokenizer: Tokenizer, longest: int, found: Findings
    ) -> None:
        columns = str((conversations.layouts_of(spec), spec.ignore_columns))
        version = Paths(files).version, tokenizer.fingerprint(), columns
        folder = made_once(
            f"{digest_of(part.encode() for part in version)}-examples",
            lambda draft: _tokenize(files, spec, tokenizer, draft),
        )
        self._files, entries = files, np.fromfile(folder / "examples", _EXAMPLE)
        for note, (count, names) in json.loads((folder / "notes.json").read_text()).items():
            if note == conversations.REJECTED:
                found.leave_out_parts(note, names, count)
            else:
                found.warn(f"In {count:,} example{'s' * (count > 1)}, such as {names[0]}, {note}.")
        has_answer, fits = entries["scored"] > 0, entries["length"] <= longest
        too_long = f"the example is over data.sequence_length, {longest:,} tokens"
        for reason, marks in {"the example has no answer": ~has_answer, too_long: ~fits}.items():
            names = map(self._name_of, entries[marks][:EXAMPLES])
            found.leave_out_parts(reason, names, int(marks.sum()))
        if not has_answer.any():
            raise SetupError(f"data.path: no example in {files[0]} has an answer to learn")
        if not fits[has_answer].any():
            raise SetupError(
                f"data.sequence_length: it is {longest:,}, and the shortest example in {files[0]} "
                f"has {entries['length'][has_answer].min():,} tokens"
            )
        self._entries = entries[has_answer & fits]
        self._tokens = np.memmap(folder / "tokens", np.int32, "r")

    @property
    def lengths(self) -> np.ndarray:
        return self._entries["length"]

    @property
    def scored(self) -> np.ndarray:
        """How many tokens of each example are."""
        return self._entries["scored"]

    def __len__(self) -> int:
        return len(self._entries)

    def __getitem__(self, index: int) -> Sample:
        start, length = self._entries[index][["start", "length"]].item()
        return torch.from_numpy(np.array(self._tokens[start : start + length], np.int64)), None

    def labels(self) -> None:
        return None

    def contents(self) -> Contents:
        return Contents.one_each(self._entries["digest"])

    def name(self, index: int) -> str:
        return self._name_of(self._entries[index])

    def fingerprint(self) -> None:
        return None

    def _name_of(self, entry: np.ndarray) -> str:
        return _row_name(entry["row"], self._files[entry["file"]])


def _row_name(row: int | np.ndarray, path: str) -> str:
    return f"row {row} of {os.path.basename(path)}"


class _Rendered(NamedTuple):
    chat: Chat
    file: int
    row: int
    digest: bytes


def _tokenize(files: list[str], spec: DataSpec, tokenizer: Tokenizer, folder: Path) -> None:
    start, sizes = 0, list(map(os.path.getsize, files))
    counts, names = Counter[str](), defaultdict[str, list[str]](list)  # by note

    def rendered(show: Callable[[int], None]) -> Iterator[_Rendered]:
        for number, path in enumerate(files):
            if not rows.has_rows(path):
                raise SetupError(f"data.path: {path} is plain text, among files of examples")
            before = sum(sizes[:number])
            for count, row in enumerate(conversations.rows_of(path, spec), 1):
                conversation, notes = conversations.read_conversation(row, spec)
                chat, more = _chat_of(conversation, tokenizer, row.place)
                for note in sorted(notes | more) if conversation else [conversations.REJECTED]:
                    counts[note] += 1
                    names[note] += [_row_name(count, path)] * (counts[note] <= EXAMPLES)
                if conversation:
                    # Not of the tokens: a template may put the day's date among them.
                    said = json.dumps(conversation, sort_keys=True, default=str).encode()
                    yield _Rendered(chat, number, count, digest_of_bytes(said))
                show(before + row.bytes_read)

    with (
        (folder / "tokens").open("wb") as file,
        (folder / "examples").open("wb") as index,
        progress("Tokenising", sum(sizes)) as show,
    ):
        for batch in in_batches(rendered(show), lambda example: example.chat.text):
            all_tokens = tokenize_chats([example.chat for example in batch], tokenizer)
            for example, tokens in zip(batch, all_tokens, strict=True):
                file.write(tokens.tobytes())
                entry = start, len(tokens), (tokens >= 0).sum(), example.file, example.row
                index.write(struct.pack("<5q8s", *entry, example.digest))
                start += len(tokens)
    (folder / "notes.json").write_text(json.dumps({n: (counts[n], names[n]) for n in counts}))


def _chat_of(
    conversation: conversations.Conversation | None, tokenizer: Tokenizer, place: str
) -> tuple[Chat, set[str]]:
    if not (conversation and conversation.answers):
        return Chat("", []), set()
    try:
        return render_conversation(conversation, tokenizer)
    except Exception as error:  # a template may raise anything
        raise SetupError(
            f"data.path: the chat template cannot take {place}: {str(error).rstrip('.')}. A "
            "model's folder may hold another template, as chat_template.jinja"
        ) from error
