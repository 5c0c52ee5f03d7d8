"""Gives a script that has become a site samples of its own."""

import random
from collections.abc import Callable, Iterator
from functools import cache, wraps
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from gsbp_ray.exchange.hub.client.loaders import is_site_loader, site_loader

_steps = 0


def note_step() -> None:
    global _steps
    _steps += 1


def take_own_samples(site: int) -> None:
    """For a script that draws its batches itself, from a seed that all sites have."""
    if site:
        seed = int(np.random.SeedSequence([torch.initial_seed(), site]).generate_state(1)[0])
        for reseed in torch.manual_seed, np.random.seed, random.seed:
            reseed(seed)


@cache
def watch_loaders() -> None:
    plain = DataLoader.__iter__

    @wraps(plain)
    def iterate(loader: DataLoader[Any]) -> Any:
        return plain(loader) if is_site_loader(loader) else _until_a_step(loader, plain)

    DataLoader.__iter__ = iterate  # type: ignore[method-assign]


def _until_a_step(loader: DataLoader[Any], plain: Callable[..., Iterator[Any]]) -> Iterator[Any]:
    """A loader trains if a step comes between two of its batches. Others stay as they are."""
    steps = _steps
    for given, batch in enumerate(plain(loader), start=1):
        yield batch
        if _steps > steps:
            is_stream = isinstance(loader.dataset, IterableDataset)
            left = (
                None if is_stream or not hasattr(loader.sampler, "__len__") else len(loader) - given
            )
            yield from islice(plain(site_loader(loader)), left)
            return
