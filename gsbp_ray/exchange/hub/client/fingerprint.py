"""Tells whether two sites hold the same data, from a few samples."""

import hashlib
import random
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

_SAMPLES = 16


def first_samples(stream: Iterable[Any]) -> list[Any]:
    with seeded(0):
        return list(islice(stream, _SAMPLES))


def spread_samples(dataset: Any) -> list[Any]:
    """With its length. A data set that takes other keys than numbers gives none."""
    try:
        with seeded(0):
            places = range(0, len(dataset), -(-len(dataset) // _SAMPLES))
            return [len(dataset), *(dataset[place] for place in places)]
    except (LookupError, TypeError, ValueError, NotImplementedError):
        return []


def fingerprint(samples: Sequence[Any]) -> str:
    """Samples that cannot be read count as this site's own, so that none is left out."""
    words = list(_words(samples))
    if len(words) < max(len(samples), 1):
        return secrets.token_hex(16)
    return hashlib.sha256("\0".join(words).encode(errors="backslashreplace")).hexdigest()[:32]


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Inside, augmentations and shuffles are the same at every site. They use up no numbers."""
    states = random.getstate(), np.random.get_state()
    with torch.random.fork_rng(devices=[]):
        for reseed in torch.default_generator.manual_seed, random.seed, np.random.seed:
            reseed(seed)
        try:
            yield
        finally:
            random.setstate(states[0])
            np.random.set_state(states[1])


def _words(value: Any) -> Iterator[str]:
    if isinstance(value, str | bytes | int | float):
        yield repr(value)
    elif isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _words(part)
    elif isinstance(value, Tensor) or hasattr(value, "__array_interface__"):
        values = value.detach().cpu() if isinstance(value, Tensor) else np.asarray(value)
        if isinstance(values, Tensor) and values.is_floating_point():
            values = values.to_dense().double()
        if (array := np.asarray(values)).dtype.kind == "f":  # processors round differently
            weighted = np.abs(array.ravel()) @ np.linspace(1, 2, array.size)
            yield f"{array.shape} {weighted:.4g}"
        else:
            yield from (
                _words(array.tolist()) if array.dtype.kind == "O" else [array.tobytes().hex()]
            )
