"""The order of one epoch's samples, as a function of a seed."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

# Gives the samples from one place in the order to another.
Shuffle = Callable[[int, int], Tensor]


class Chunks(NamedTuple):
    """Samples that are read in runs, of which only so many fit the memory at once."""

    counts: np.ndarray
    window: int  # in samples


def whole_shuffle(samples: int, seed: int) -> Shuffle:
    order = _permutation(samples, seed)
    return lambda start, stop: order[start:stop]


def windowed_shuffle(chunks: Chunks, seed: int) -> Shuffle:
    """The chunks come in any order, and samples mix with those of the same window of chunks."""
    order = _permutation(len(chunks.counts), seed).numpy()
    firsts, counts = (np.cumsum(chunks.counts) - chunks.counts)[order], chunks.counts[order]
    places = np.concatenate([[0], np.cumsum(counts)])  # of the chunks, in this epoch
    edges = np.unique(places[np.searchsorted(places, np.arange(0, places[-1], chunks.window))])
    edges = np.union1d(edges, places[-1:])

    @lru_cache(2)
    def window(number: int) -> np.ndarray:
        start, stop = edges[number : number + 2].tolist()
        mixed = start + _permutation(stop - start, (seed + 1 + number) % 2**63).numpy()
        chunk = np.searchsorted(places, mixed, "right") - 1
        return firsts[chunk] + mixed - places[chunk]

    def take(start: int, stop: int) -> Tensor:
        first, last = (np.searchsorted(edges, [start, stop - 1], "right") - 1).tolist()
        parts = (
            window(n)[max(start - edges[n], 0) : stop - edges[n]] for n in range(first, last + 1)
        )
        return torch.from_numpy(np.concatenate(list(parts)))

    return take


def _permutation(count: int, seed: int) -> Tensor:
    return torch.randperm(count, generator=torch.Generator().manual_seed(seed))
