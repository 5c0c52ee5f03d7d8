"""Text, tokenised once on each node into a file that its workers map, and cut into sequences."""

import hashlib
import json
import os
import re
import struct
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path

import numpy as np
import torch

from gsbp_ray.errors import SetupError
from gsbp_ray.spec.data_roots import DataRoots
from gsbp_ray.spec.workload import DataSpec
from gsbp_ray.workloads.data import conversations, documents, folders, rows, split_names
from gsbp_ray.workloads.data.contents import Contents, are_copies
from gsbp_ray.workloads.data.documents import Piece
from gsbp_ray.workloads.data.excerpts import quoted_sequences
from gsbp_ray.workloads.data.findings import Findings
from gsbp_ray.workloads.data.node_cache import made_once
from gsbp_ray.workloads.data.progress import progress
from gsbp_ray.workloads.data.samples import Paths, Sample, Source, digest_of
from gsbp_ray.workloads.data.sources.examples import Examples
from gsbp_ray.workloads.models.tokenizers import Tokenizer, in_batches

# Where its tokens end, their digest, and its file's number.
_DOCUMENT = np.dtype([("end", "<i8"), ("digest", "<u8"), ("file", "<i8")])

TextSplits = tuple[list[str], list[str] | None]  # the files to train on, and any to validate on


class Sequences:
    """Each has one token more than its length, which is the next one's first."""

    def __init__(
        self, files: list[str], spec: DataSpec, tokenizer: Tokenizer, length: int, found: Findings
    ) -> None:
        self._length, kind = length, np.uint16 if tokenizer.size <= 2**16 else np.uint32
        version = Paths(files).version, tokenizer.fingerprint(), spec.text_column or ""
        folder = made_once(
            f"{digest_of(part.encode() for part in version)}-tokens",
            lambda draft: _tokenize(files, spec.text_column, tokenizer, kind, draft),
        )
        for path, count in json.loads((folder / "empty.json").read_text()).items():
            found.leave_out_parts("the document is empty", [f"in {os.path.basename(path)}"], count)
        if (count := (folder / "tokens").stat().st_size // np.dtype(kind).itemsize) <= length:
            raise SetupError(
                f"data.path: {files[0]}{' and its like' * (len(files) > 1)} gave {count} tokens, "
                f"and one sequence takes {length + 1}: lower data.sequence_length, or add text"
            )
        self._tokens, self._version = np.memmap(folder / "tokens", kind, "r"), folder.name
        self._files, self._documents = files, np.fromfile(folder / "documents", _DOCUMENT)

    def __len__(self) -> int:
        return (len(self._tokens) - 1) // self._length

    def __getitem__(self, index: int) -> Sample:
        tokens = self._tokens[index * self._length : (index + 1) * self._length + 1]
        return torch.from_numpy(np.array(tokens, np.int64)), None

    def labels(self) -> None:
        return None

    def contents(self) -> Contents:
        ends, digests = self._documents["end"], self._documents["digest"]
        firsts = np.concatenate([[0], ends[:-1]]) // self._length
        counts = (np.minimum((ends - 1) // self._length + 1, len(self)) - firsts).clip(0)
        owners = np.repeat(np.arange(len(ends)), counts)
        samples = firsts[owners] + np.arange(len(owners)) - np.searchsorted(owners, owners)
        return Contents(samples, digests[owners], are_copies(digests)[owners])

    def quoted_from(self, train: "Sequences") -> np.ndarray:
        def fill(folder: Path) -> None:
            np.save(folder / "marks", quoted_sequences(self._tokens, train._tokens, self._length))

        name = f"{self._version}-{train._version}-{self._length}"
        return np.load(made_once(name, fill) / "marks.npy")

    def name(self, index: int) -> str:
        middle = (index + 0.5) * self._length
        document = self._documents[np.searchsorted(self._documents["end"], middle)]
        return f"sequence {index}, from {os.path.basename(self._files[document['file']])}"

    def fingerprint(self) -> None:
        return None


class TextFiles:
    """Those of a spec. They hold either documents or examples."""

    def __init__(self, spec: DataSpec, place: Path, roots: DataRoots, findings: Findings) -> None:
        self.spec, self.findings, self.place = spec, findings, place
        self.paths = _find_files(self.place, spec, roots, findings)
        has_prompts = any(conversations.holds_conversations(path, spec) for path in self.paths)
        if has_prompts and spec.text_column:
            findings.warn(
                f"The rows are examples, and only their {spec.text_column} is used. Without "
                "data.text_column, the model would learn each answer given its prompt."
            )
        self.are_examples = conversations.names_columns(spec) or (
            has_prompts and not spec.text_column
        )

    @property
    def names_its_training_split(self) -> bool:
        return self.place.is_dir() and bool(
            self.spec.train_split or _are_splits(self.paths, self.place, self.spec)
        )

    def splits(self) -> TextSplits:
        if self.names_its_training_split:
            return split_names.choose_files(self.paths, self.place, self.spec, self.findings)
        if self.place.is_dir() and (by_name := _held_out_by_name(self.paths, self.spec)):
            return split_names.choose_among(by_name, self.spec, self.findings)
        return self.as_one_split()

    def as_one_split(self) -> TextSplits:
        self.findings.use(self.paths)
        return self.paths, None


def open_text(files: TextFiles, splits: TextSplits, tokenizer: Tokenizer, length: int) -> Source:
    (train, validation), settings = splits, (files.spec, tokenizer, length, files.findings)
    if files.are_examples:
        examples = Examples(train, *settings)
        return Source(examples, Examples(validation, *settings) if validation else None, [])
    trained = Sequences(train, *settings)
    held_out = Sequences(validation, *settings) if validation else None
    return Source(trained, held_out, [], held_out.quoted_from(trained) if held_out else None)


def _find_files(place: Path, spec: DataSpec, roots: DataRoots, findings: Findings) -> list[str]:
    if place.is_file():
        return [str(place)]
    findings.cover(place, "it is an image")
    extensions = documents.PLAIN + rows.EXTENSIONS
    found = folders.files_under(place, extensions + rows.COMPRESSED, roots)
    paths = [path for path in found if rows.kind_of(path) in extensions]
    notes = {path for path in paths if folders.describes_the_data(path)}
    # Beside other data, a table most often lists the files, and a .json file holds settings.
    tables = [path for path in paths if rows.kind_of(path) in rows.TABLES]
    if len(tables) < len(set(paths) - notes):
        lists = {path for path in tables if not _holds_samples(path, spec)}
        paths = [path for path in paths if path not in lists]
    if not all(rows.kind_of(path) in rows.JSON or path in notes for path in paths):
        paths = [path for path in paths if rows.kind_of(path) not in rows.JSON]
    if not any(rows.has_rows(path) and path not in notes for path in paths):
        # Further down in a folder of documents, a README is one of them.
        notes = {path for path in notes if Path(path).parent == place}
    for path in notes:
        findings.leave_out(path, "it describes the data")
    if not (paths := [path for path in paths if path not in notes]):
        raise folders.wrong_layout(place, f"{', '.join(extensions)} files beside its notes")
    return paths


def _holds_samples(table: str, spec: DataSpec) -> bool:
    try:
        return conversations.holds_conversations(table, spec) or documents.has_text_column(
            table, spec.text_column
        )
    except SetupError:  # it is reported as left out
        return False


def _held_out_by_name(paths: list[str], spec: DataSpec) -> dict[str, list[str]]:
    """As valid.txt beside corpus.txt, or validation/ beside books/. All else is trained on."""
    top = os.path.commonpath([os.path.dirname(path) for path in paths])
    entries = {
        path: Path(os.path.relpath(rows.split_name(path)[0], top)).parts[0] for path in paths
    }
    words = {entry: split_names.split_word(entry) for entry in entries.values()}
    others = {" ".join(re.findall(r"[^\W\d_]+", rest)) for word, rest in words.values() if not word}
    # Among many documents, one that is called testing is only a document.
    is_alone = sum(not word for word, _ in words.values()) == 1
    usual = split_names.VALIDATION_NAMES if is_alone else ("val", "valid", "validation")
    splits = defaultdict(list)
    for path, entry in entries.items():
        word, rest = words[entry]
        if entry.lower() == (spec.validation_split or "").lower():
            splits[entry.lower()].append(path)
        else:
            is_held = word in usual and (not rest or rest in others)
            splits[word if word and is_held else "train"].append(path)
    return splits if spec.validation_split or ("train" in splits and len(splits) > 1) else {}


def _are_splits(paths: list[str], folder: Path, spec: DataSpec) -> bool:
    """Among many documents, one on a train or a test is only a document."""
    names = [rows.split_name(os.path.relpath(path, folder))[0] for path in paths]
    words = {split_names.split_word(part) for name in names for part in name.split("/")}
    splits = {split_names.split_in(name, spec) for name in names}
    if None in splits:
        return any((name, "") in words for name in split_names.TRAINING_NAMES)
    return not splits.isdisjoint(split_names.TRAINING_NAMES)


def _tokenize(
    files: list[str], column: str | None, tokenizer: Tokenizer, kind: type, folder: Path
) -> None:
    empty: dict[str, int] = {}
    sizes = list(map(os.path.getsize, files))

    def pieces() -> Iterator[Piece]:
        before = 0
        for path, size in zip(files, sizes, strict=True):
            is_first = True
            for piece in documents.read_pieces(path, column):
                if is_first and piece.ends_document and not piece.text.strip():
                    empty[path] = empty.get(path, 0) + 1
                else:
                    yield piece._replace(bytes_read=before + max(piece.bytes_read, 1))
                is_first = piece.ends_document
            before += size

    file_ends, starts, count, digest = list(accumulate(sizes)), True, 0, hashlib.sha256()
    with (
        (folder / "tokens").open("wb") as file,
        (folder / "documents").open("wb") as index,
        progress("Tokenising", sum(sizes)) as show,
    ):
        for batch in in_batches(pieces(), lambda piece: piece.text):
            for piece, tokens in zip(batch, tokenizer.encode([p.text for p in batch]), strict=True):
                for part in tokenizer.start * starts, tokens, tokenizer.end * piece.ends_document:
                    file.write(content := np.asarray(part, kind).tobytes())
                    digest.update(content)
                    count += len(part)
                if starts := piece.ends_document:
                    number = bisect_left(file_ends, piece.bytes_read)
                    index.write(struct.pack("<q8sq", count, digest.digest(), number))
                    digest = hashlib.sha256()
            show(batch[-1].bytes_read)
    (folder / "empty.json").write_text(json.dumps(empty))
