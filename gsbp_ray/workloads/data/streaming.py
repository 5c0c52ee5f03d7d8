"""Splits a corpus of tokens by its chunks' sizes, so that training starts before it is read."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np

from gsbp_ray.errors import SetupError
from gsbp_ray.records.split_record import EarlierData, SplitRecord
from gsbp_ray.spec.workload import DataSpec
from gsbp_ray.workloads.data import resuming, split_names
from gsbp_ray.workloads.data.findings import Findings
from gsbp_ray.workloads.data.listing import Listing
from gsbp_ray.workloads.data.samples import digest_of
from gsbp_ray.workloads.data.sources.tokens import FLAT, Corpus, CorpusPart, holds_tokens
from gsbp_ray.workloads.data.splits import DataSet

_LEAST_CHUNKS_HELD_FROM = 16


def token_files(listing: Listing, spec: DataSpec) -> list[str]:
    """None where the text is still to be tokenised."""
    flat, tables = (listing.with_suffix(suffix) for suffix in (FLAT, ".parquet"))
    if spec.token_type and not flat:
        raise SetupError(f"data.token_type: it is for {FLAT} files, and {spec.path} has none")
    # Beside text, a .bin file is most often something else.
    if flat and (spec.token_type or listing.has_only(FLAT)):
        return flat
    return tables if tables and holds_tokens(listing.files, tables[0], spec) else []


def open_tokens(
    listing: Listing,
    paths: list[str],
    spec: DataSpec,
    vocabulary: int,
    length: int,
    usual_share: Callable[[int], float],
    earlier: EarlierData | None,
) -> DataSet:
    findings = Findings()
    if others := sorted(set(listing.paths) - set(paths)):
        findings.leave_out_parts("it holds no tokens", map(listing.name_of, others), len(others))
    train_paths, given = (paths, None)
    if not listing.is_file:
        train_paths, given = split_names.choose_files(paths, Path(listing.root), spec, findings)
    if unused := sorted(set(paths) - {*train_paths, *(given or ())}):
        reason = "it is in neither the training nor the validation split"
        findings.leave_out_parts(reason, map(listing.name_of, unused), len(unused))
    corpora = [
        Corpus(listing.files, p, spec, vocabulary, length) for p in (train_paths, given) if p
    ]
    counts = corpora[0].counts
    if given:
        held = np.zeros_like(counts)
        validation = CorpusPart(corpora[1], np.zeros_like(corpora[1].counts), corpora[1].counts)
    else:
        held = _held_out(counts, spec.validation_fraction or usual_share(max(counts.sum(), 1)))
        validation = CorpusPart(corpora[0], counts - held, held)
    train = CorpusPart(corpora[0], np.zeros_like(counts), counts - held)
    if not (len(train) and len(validation)):
        raise SetupError(
            f"data.path: {spec.path} has too few tokens to train and to validate on sequences of "
            f"{length}: lower data.sequence_length, or add text"
        )
    identity = digest_of([*(corpus.digest.encode() for corpus in corpora), held.tobytes()])
    if earlier and (not earlier.split or earlier.split.identity != identity):
        resuming.refuse("their files or their tokens differ, and a stream is split by position")
    empty = np.zeros(0, np.uint8), np.zeros(0, "<u8"), np.zeros(0)
    return DataSet(train, validation, [], findings, SplitRecord([], identity, *empty), None)


def _held_out(counts: np.ndarray, share: float) -> np.ndarray:
    """How many of each chunk's last sequences. Those chunks are spread over the corpus."""
    held, usable = np.zeros_like(counts), np.flatnonzero(counts)
    if not len(usable):
        return held
    wanted = max(round(share * counts.sum()), 1)
    chunks = max(_LEAST_CHUNKS_HELD_FROM, math.ceil(2 * wanted / counts[usable].mean()))
    places = np.linspace(0, len(usable) - 1, min(chunks, len(usable), wanted)).round()
    chosen = usable[places.astype(int)]
    parts = np.diff(np.round(np.cumsum([0, *counts[chosen]]) * wanted / counts[chosen].sum()))
    held[chosen] = np.minimum(parts, counts[chosen])
    return held
