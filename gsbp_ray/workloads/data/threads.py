"""Reads many files side by side."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from os import sched_getaffinity
from typing import TypeVar

_CHUNK = 64

Done = TypeVar("Done")


def map_on_all_cores(work: Callable[[int], Done], count: int) -> Iterator[Done]:
    """In order, with few results held at a time. Pillow decodes without Python's lock."""
    threads = len(sched_getaffinity(0))
    with ThreadPoolExecutor(threads) as pool:
        for start in range(0, count, threads * _CHUNK):
            indices = range(start, min(start + threads * _CHUNK, count))
            chunks = (indices[at : at + _CHUNK] for at in range(0, len(indices), _CHUNK))
            for results in pool.map(lambda chunk: list(map(work, chunk)), chunks):
                yield from results
