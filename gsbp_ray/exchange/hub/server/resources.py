"""A hub's cores and memory."""

import mmap
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import pairwise

import psutil
import torch
from torch import Tensor

# With fewer, a thread's start takes longer than its blocks.
LEAST_BLOCKS_OF_A_THREAD = 2**14
MOST_MEMORY_SHARE = 0.9


@cache
def cores() -> int:
    process = psutil.Process()
    return len(process.cpu_affinity()) if hasattr(process, "cpu_affinity") else psutil.cpu_count()


def on_all_cores(work: Callable[[slice], None], blocks: int) -> None:
    """Each call gets a part of a round's blocks, which do not depend on each other."""
    if (parts := min(cores(), blocks // LEAST_BLOCKS_OF_A_THREAD)) < 2:
        return work(slice(0, blocks))
    spans = [slice(*ends) for ends in pairwise(blocks * i // parts for i in range(parts + 1))]
    list(_threads().map(work, spans))
    return None


class Memory:
    """Gives zeros: in the machine's memory while that lasts, and then in mapped files.

    A round writes to nearly every page, and the system would keep saving those of a file.
    """

    def __init__(self) -> None:
        self._left = MOST_MEMORY_SHARE * psutil.virtual_memory().available

    def zeros(self, size: int, dtype: torch.dtype) -> Tensor:
        """Their pages take no room until they are written."""
        if not (length := size * dtype.itemsize):
            return torch.empty(0, dtype=dtype)
        if length <= self._left:
            self._left -= length
            return torch.frombuffer(mmap.mmap(-1, length, mmap.MAP_PRIVATE), dtype=dtype)
        with tempfile.TemporaryFile() as file:
            file.truncate(length)
            return torch.frombuffer(mmap.mmap(file.fileno(), length), dtype=dtype)


@cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(cores())
