"""Text, tokenised once on each node into a file that its workers map, and cut into sequences."""

import json
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch

from gsbp_ray.errors import SetupError
from gsbp_ray.spec.data_roots import DataRoots, locate
from gsbp_ray.spec.workload import DataSpec
from gsbp_ray.workloads.data import documents, folders, split_names
from gsbp_ray.workloads.data.documents import Piece
from gsbp_ray.workloads.data.findings import Findings
from gsbp_ray.workloads.data.node_cache import made_once
from gsbp_ray.workloads.data.progress import progress
from gsbp_ray.workloads.data.samples import Paths, Sample, Source, digest_of
from gsbp_ray.workloads.models.tokenizers import Tokenizer

_CHARACTERS_AT_ONCE = 2**19


class Sequences:
    """Each has one token more than its length, which is the next one's first."""

    def __init__(
        self, files: list[str], spec: DataSpec, tokenizer: Tokenizer, length: int, found: Findings
    ) -> None:
        self._length, kind = length, np.uint16 if tokenizer.size <= 2**16 else np.uint32
        version = Paths(files).fingerprint(), tokenizer.fingerprint(), spec.text_column or ""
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
        self._tokens = np.memmap(folder / "tokens", kind, "r")

    def __len__(self) -> int:
        return (len(self._tokens) - 1) // self._length

    def __getitem__(self, index: int) -> Sample:
        tokens = self._tokens[index * self._length : (index + 1) * self._length + 1]
        return torch.from_numpy(np.array(tokens, np.int64)), None

    def labels(self) -> None:
        return None

    def fingerprint(self) -> None:
        return None


def open_text(
    spec: DataSpec, roots: DataRoots, findings: Findings, tokenizer: Tokenizer, length: int
) -> Source:
    train, validation = _find_files(spec, roots, findings)
    held_out = Sequences(validation, spec, tokenizer, length, findings) if validation else None
    return Source(Sequences(train, spec, tokenizer, length, findings), held_out, [])


def _find_files(
    spec: DataSpec, roots: DataRoots, findings: Findings
) -> tuple[list[str], list[str] | None]:
    assert spec.path is not None
    place = locate("data.path", spec.path, roots)
    if place.is_file():
        folders.refuse_splits_of_a_file(spec)
        if place.suffix.lower() in (".json", ".csv", ".tsv"):
            raise SetupError(f"data.path: {place} is a table; save it as .jsonl or .parquet")
        return [str(place)], None
    findings.cover(place, "it is an image")
    if not (paths := list(folders.files_under(place, documents.EXTENSIONS, roots))):
        raise folders.wrong_layout(place, f"{', '.join(documents.EXTENSIONS)} files")
    if rows := [path for path in paths if not path.lower().endswith(documents.PLAIN)]:
        notes = [p for p in paths if Path(p).stem.lower() in ("readme", "license", "licence")]
        for path in notes:
            findings.leave_out(path, f"it describes the data in {os.path.basename(rows[0])}")
        paths = [path for path in paths if path not in notes]
    if spec.train_split or spec.validation_split or _are_splits(paths, place, spec):
        return split_names.choose_files(paths, place, spec, findings)
    findings.use(paths)
    return paths, None


def _are_splits(paths: list[str], folder: Path, spec: DataSpec) -> bool:
    """Among many documents, one on a train or a test is only a document."""
    names = [os.path.splitext(os.path.relpath(path, folder))[0] for path in paths]
    words = {split_names.split_word(part) for name in names for part in name.split("/")}
    splits = {split_names.split_in(name, spec) for name in names}
    if None in splits:
        return any((name, "") in words for name in split_names.TRAINING_NAMES)
    return not splits.isdisjoint(split_names.TRAINING_NAMES)


def _tokenize(
    files: list[str], column: str | None, tokenizer: Tokenizer, kind: type, folder: Path
) -> None:
    empty: dict[str, int] = {}

    def pieces() -> Iterator[Piece]:
        before = 0
        for path in files:
            is_first = True
            for piece in documents.read_pieces(path, column):
                if is_first and piece.ends_document and not piece.text.strip():
                    empty[path] = empty.get(path, 0) + 1
                else:
                    yield piece._replace(bytes_read=before + piece.bytes_read)
                is_first = piece.ends_document
            before += os.path.getsize(path)

    total, starts = sum(map(os.path.getsize, files)), True
    with (folder / "tokens").open("wb") as file, progress("Tokenising", total) as show:
        for batch in _batches(pieces()):
            for piece, tokens in zip(batch, tokenizer.encode([p.text for p in batch]), strict=True):
                parts = tokenizer.start * starts, tokens, tokenizer.end * piece.ends_document
                file.writelines(np.asarray(part, kind).tobytes() for part in parts)
                starts = piece.ends_document
            show(batch[-1].bytes_read)
    (folder / "empty.json").write_text(json.dumps(empty))


def _batches(pieces: Iterable[Piece]) -> Iterator[list[Piece]]:
    batch, characters = [], 0
    for piece in pieces:
        batch.append(piece)
        if (characters := characters + len(piece.text)) >= _CHARACTERS_AT_ONCE:
            yield batch
            batch, characters = [], 0
    if batch:
        yield batch
