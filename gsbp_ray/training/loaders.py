"""Makes a batch of each order, in this process or in loaders that are forked from it."""

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from gsbp_ray.errors import SetupError

AHEAD = 2  # the orders that each loader has at a time

# A batch's sample positions, and a seed for their augmentation.
Order = tuple[Tensor, int]
MakeBatch = Callable[[Tensor], Any]


def make_batches(make_batch: MakeBatch, orders: Iterable[Order], processes: int) -> Iterator[Any]:
    """The same batches with any number of `processes`."""
    batches, parent = _SeededBatches(make_batch), os.getpid()
    loaded: Iterable[Any] = map(batches.__getitem__, orders)
    if processes:
        loaded = DataLoader(
            batches,
            batch_size=None,
            sampler=orders,
            num_workers=processes,
            prefetch_factor=AHEAD,
            collate_fn=lambda batch: batch,
            multiprocessing_context="fork",
            # Loaders look for their parent only between batches, and hold its sockets open.
            worker_init_fn=lambda _: end_with(parent),
            generator=torch.Generator(),  # or it would draw from the global one
        )
    for batch in loaded:
        if isinstance(batch, SetupError):
            raise batch
        yield batch


def end_with(parent: int) -> None:
    """Ends this process once its parent is gone, whatever it is doing then."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


class _SeededBatches(Dataset[Any]):
    def __init__(self, make_batch: MakeBatch) -> None:
        self._make_batch = make_batch

    def __getitem__(self, order: Order) -> Any:
        positions, seed = order
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            try:
                return self._make_batch(positions)
            except SetupError as error:
                return error  # a DataLoader would bury its message in a traceback
