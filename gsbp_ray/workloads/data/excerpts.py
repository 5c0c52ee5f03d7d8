"""Finds validation text that was cut from the training text, as with `tail`."""

from collections.abc import Iterator

import numpy as np

# So many equal tokens in a row are a copy, and no common phrase.
PASSAGE = 256
_AT_ONCE, _TOP_BITS = 2**16, 24
_BASE = 0x9E3779B97F4A7C15  # odd, so that it has an inverse modulo 2**64


def quoted_sequences(validation: np.ndarray, train: np.ndarray, length: int) -> np.ndarray:
    """Marks the sequences of `length` tokens that are in, or next to, a passage of `train`."""
    pieces = (hashes[::PASSAGE] for hashes in _window_hashes(validation))
    wanted = np.concatenate([np.zeros(0, np.uint64), *pieces])
    # Nearly all of the training text is ruled out by the top bits alone.
    is_likely, found = np.zeros(2**_TOP_BITS, bool), [wanted[:0]]
    is_likely[wanted >> 64 - _TOP_BITS] = True
    for hashes in _window_hashes(train):
        found.append(hashes[is_likely[hashes >> 64 - _TOP_BITS]])
    is_quoted = np.isin(wanted, np.concatenate(found))
    marks = np.zeros((len(validation) - 1) // length, bool)
    for passage in np.flatnonzero(is_quoted).tolist():
        # The copy may reach nearly a passage further on either side.
        marks[max(passage - 1, 0) * PASSAGE // length : -(-(passage + 2) * PASSAGE // length)] = (
            True
        )
    return marks


def _window_hashes(tokens: np.ndarray) -> Iterator[np.ndarray]:
    """Rabin and Karp's hash of the passage that starts at each token, some thousands at a time."""
    powers, inverses = (
        np.full(_AT_ONCE + PASSAGE, base, np.uint64).cumprod()
        for base in (_BASE, pow(_BASE, -1, 2**64))
    )
    for start in range(0, len(tokens) - PASSAGE + 1, _AT_ONCE):
        part = tokens[start : start + _AT_ONCE + PASSAGE - 1]
        sums = np.concatenate([np.zeros(1, np.uint64), (part * powers[: len(part)]).cumsum()])
        yield (sums[PASSAGE:] - sums[:-PASSAGE]) * inverses[: len(sums) - PASSAGE]
