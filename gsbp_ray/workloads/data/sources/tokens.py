"""Text that is tokens already: flat .bin files, or Parquet with `input_ids`. It is read as needed.

A *chunk* is what one read gives: a row group, or a stretch of a flat file.
"""

from collections import OrderedDict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch
from pyarrow import fs

from gsbp_ray.errors import SetupError
from gsbp_ray.spec.workload import DataSpec
from gsbp_ray.workloads.data.conversations import layout_in
from gsbp_ray.workloads.data.documents import TEXT_COLUMNS
from gsbp_ray.workloads.data.samples import Sample, digest_of

FLAT, COLUMN = ".bin", "input_ids"
# So many are shuffled among each other, and so a worker holds about as many.
WINDOW_TOKENS = 2**25
_FLAT_CHUNK_TOKENS, _CHECKED_BYTES, _FILES_AT_ONCE = 2**18, 2**12, 16
_LARGEST_VOCABULARY = 2**20
_NOT_SCORED = -100  # among `labels`


class TokenFile(NamedTuple):
    path: str
    chunks: list[int]  # the tokens of each
    digest: str  # of its size and its two ends


class Corpus:
    """The chunks of some files, each of which is cut into sequences. A last one is padded."""

    def __init__(
        self, files: fs.FileSystem, paths: list[str], spec: DataSpec, vocabulary: int, length: int
    ) -> None:
        self._files, self._type, self._vocabulary = files, spec.token_type, vocabulary
        self.length, self._stride = length, max(_FLAT_CHUNK_TOKENS // length, 1) * length
        with ThreadPoolExecutor(_FILES_AT_ONCE) as pool:
            self._parts = list(pool.map(self._survey, paths))
        self._first_chunks = np.cumsum([0, *(len(part.chunks) for part in self._parts)])
        tokens = np.array([count for part in self._parts for count in part.chunks], np.int64)
        self.counts = np.maximum(-(-(tokens - 1) // length), 0)  # each chunk's sequences
        self.digest = digest_of(part.digest.encode() for part in self._parts)
        self._held: OrderedDict[int, np.ndarray] = OrderedDict()

    def sequence(self, chunk: int, number: int) -> torch.Tensor:
        """It has one token more than its length. One that is not scored is `~token`."""
        if chunk not in self._held:
            while sum(map(len, self._held.values())) > 1.25 * WINDOW_TOKENS:
                self._held.popitem(last=False)
            self._held[chunk] = self._read(chunk)
        self._held.move_to_end(chunk)
        tokens = self._held[chunk][number * self.length :][: self.length + 1].astype(np.int64)
        return torch.from_numpy(
            np.pad(tokens, (0, self.length + 1 - len(tokens)), constant_values=~0)
        )

    def file_of(self, chunk: int) -> tuple[str, int]:
        """With the chunk's number in it."""
        place = int(np.searchsorted(self._first_chunks, chunk, "right")) - 1
        return self._parts[place].path, chunk - int(self._first_chunks[place])

    def _survey(self, path: str) -> TokenFile:
        with self._opened(path) as file:
            size, head = file.size(), file.read_at(_CHECKED_BYTES, 0)
            ends = head + file.read_at(_CHECKED_BYTES, max(size - _CHECKED_BYTES, 0))
            is_flat = _is_flat(path)
            chunks = self._flat_chunks(path, size, head) if is_flat else _row_groups(path, file)
        return TokenFile(path, chunks, digest_of([ends, f"{size} {chunks}".encode()]))

    def _flat_chunks(self, path: str, size: int, head: bytes) -> list[int]:
        if not self._type:
            raise SetupError(f"data.token_type: say whether {path} holds uint16 or uint32 tokens")
        count, rest = divmod(size, np.dtype(self._type).itemsize)
        if rest:
            raise SetupError(
                f"data.token_type: {path} has {size:,} bytes, so it is not {self._type}"
            )
        if self._type == "uint16" and _looks_like_uint32(head):
            raise SetupError(
                f"data.token_type: every second uint16 of {path} is next to zero, "
                "so its tokens are uint32"
            )
        return [min(self._stride + 1, count - start) for start in range(0, count, self._stride)]

    def _read(self, chunk: int) -> np.ndarray:
        (path, number), is_scored = self.file_of(chunk), None
        with self._opened(path) as file:
            if _is_flat(path):
                width = (kind := np.dtype(self._type).newbyteorder("<")).itemsize
                content = file.read_at((self._stride + 1) * width, number * self._stride * width)
                tokens = np.frombuffer(content, kind)
            else:
                tokens, is_scored = _read_group(path, pq.ParquetFile(file), number)
        if len(tokens) and not 0 <= tokens.min() <= tokens.max() < self._vocabulary:
            raise SetupError(
                f"data.path: {path} has tokens from {tokens.min():,} to {tokens.max():,}, and the "
                f"model's tokenizer has {self._vocabulary:,}. Is it of another tokenizer"
                + (", or of another data.token_type?" if _is_flat(path) else "?")
            )
        return tokens if is_scored is None else np.where(is_scored, tokens, np.invert(tokens))

    @contextmanager
    def _opened(self, path: str) -> Iterator[pa.NativeFile]:
        try:
            with self._files.open_input_file(path) as file:
                yield file
        except (pa.ArrowException, OSError) as error:
            raise SetupError(f"data.path: cannot read {path}: {error}") from error


class CorpusPart:
    """`counts[c]` sequences of each chunk c, from its sequence `firsts[c]` on."""

    def __init__(self, corpus: Corpus, firsts: np.ndarray, counts: np.ndarray) -> None:
        self._corpus, self._firsts, self._starts = corpus, firsts, np.cumsum([0, *counts])
        self.counts, self.window = counts, max(WINDOW_TOKENS // corpus.length, 1)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: int) -> Sample:
        return self._corpus.sequence(*self._locate(index)), None

    def name(self, index: int) -> str:
        return f"sequence {index}, from {self._corpus.file_of(self._locate(index)[0])[0]}"

    def labels(self) -> None:
        return None

    contents = fingerprint = labels

    def _locate(self, index: int) -> tuple[int, int]:
        chunk = int(np.searchsorted(self._starts, index, "right")) - 1
        return chunk, int(self._firsts[chunk] + index - self._starts[chunk])


def holds_tokens(files: fs.FileSystem, path: str, spec: DataSpec) -> bool:
    """Text beside them is tokenised anew, since they may be of another tokenizer."""
    if not path.lower().endswith(".parquet"):
        return _is_flat(path) and bool(spec.token_type)
    if spec.text_column or spec.messages_column or spec.prompt_column:
        return spec.text_column == COLUMN
    try:
        names = dict.fromkeys(pq.read_schema(path, filesystem=files).names)
    except (pa.ArrowException, OSError) as error:
        raise SetupError(f"data.path: cannot read {path} as Parquet: {error}") from error
    return COLUMN in names and names.keys().isdisjoint(TEXT_COLUMNS) and not layout_in(names, spec)


def _is_flat(path: str) -> bool:
    return path.lower().endswith(FLAT)


def _looks_like_uint32(head: bytes) -> bool:
    """The upper halves of such tokens would pass for tokens too, so their range does not tell."""
    if len(head) < _CHECKED_BYTES:
        return False
    lower, upper = np.frombuffer(head, "<u2").reshape(-1, 2).max(0)
    return bool(upper < _LARGEST_VOCABULARY >> 16 <= lower)


def _row_groups(path: str, file: pa.NativeFile) -> list[int]:
    """From the file's footer. An empty row counts as one token."""
    parquet = pq.ParquetFile(file)
    schema, about = parquet.schema_arrow, parquet.metadata
    kind = schema.field(COLUMN).type if COLUMN in schema.names else None
    if not pa.types.is_integer(getattr(kind, "value_type", pa.null())):
        raise SetupError(f"data.path: expected {path} to have lists of whole numbers as {COLUMN}")
    leaves = [parquet.schema.column(i).path.partition(".")[0] for i in range(about.num_columns)]
    groups = map(about.row_group, range(about.num_row_groups))
    return [group.column(leaves.index(COLUMN)).num_values for group in groups]


def _read_group(path: str, file: pq.ParquetFile, number: int) -> tuple[np.ndarray, np.ndarray]:
    """Its rows' tokens one after the other, and which of them are scored."""
    marks = {"labels": _NOT_SCORED, "attention_mask": 0, "completion_mask": 0, "assistant_masks": 0}
    names = [name for name in (COLUMN, *marks) if name in file.schema_arrow.names]
    table = file.read_row_group(number, names)
    columns = {
        name: pc.list_flatten(table[name])
        for name in names
        if hasattr(table[name].type, "value_type")
    }
    tokens = columns.pop(COLUMN)
    if tokens.null_count or any(len(column) != len(tokens) for column in columns.values()):
        raise SetupError(f"data.path: in {path}, {' and '.join(names)} have gaps, or other lengths")
    is_scored = np.ones(len(tokens), bool)
    for name, column in columns.items():
        is_scored &= column.to_numpy() != marks[name]
    return pc.cast(tokens, pa.int32()).to_numpy(), is_scored
