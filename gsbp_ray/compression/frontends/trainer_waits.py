"""Keeps Hugging Face's trainers from waiting for the link in every step, with the same losses."""

import statistics
import sys
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_GATHERS, _MOST_BATCHES_AHEAD = ("gather", "gather_for_metrics"), 64


@contextmanager
def gathering(accelerator: Any, gather: Callable[..., Any]) -> Iterator[None]:
    """Inside, its gathers call that instead, with the plain one as the first argument."""
    vars(accelerator).update(
        {name: partial(gather, getattr(accelerator, name)) for name in _GATHERS}
    )
    try:
        yield
    finally:
        for name in _GATHERS:
            del vars(accelerator)[name]


class LocalMetrics:
    """TRL gathers a dozen figures for its log in each pass. They can wait until that is written.

    A gather cannot change the loss if autograd has made the loss's node before it. From the first
    line of TRL's at which that has held, a rank counts its own figures once for each rank.
    """

    def __init__(self) -> None:
        self._after_the_loss: set[tuple[str, int]] = set()

    def around(self, compute_loss: Callable[[], Any], accelerator: Any) -> Any:
        nodes_before: dict[tuple[str, int], int] = {}
        is_local = False

        def gather(plain: Callable[..., Any], tensor: Any, **keywords: Any) -> Any:
            nonlocal is_local
            caller = sys._getframe(1)
            line = caller.f_globals["__name__"], caller.f_lineno
            if line[0].startswith("trl.") and isinstance(tensor, Tensor):
                is_local |= line in self._after_the_loss
                nodes_before.setdefault(line, torch.autograd._get_sequence_nr())
                if is_local:
                    return torch.cat([torch.atleast_1d(tensor.detach())] * dist.get_world_size())
            return plain(tensor, **keywords)

        with gathering(accelerator, gather):
            result = compute_loss()
        if node := getattr(result, "grad_fn", None):
            late = {line for line, nodes in nodes_before.items() if node._sequence_nr() < nodes}
            if early := (nodes_before.keys() - late) & self._after_the_loss:
                raise RuntimeError(
                    f"the loss may now depend on what {early.pop()} has not gathered"
                )
            self._after_the_loss |= late
        return result

    def merge(self, trainer: Any) -> None:
        """Before the log is written, in one call for all figures."""
        if not self._after_the_loss:
            return
        everyone: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, dict(own := trainer._metrics["train"]))
        for name in {name for figures in everyone for name in figures}:
            values = [figures[name] for figures in everyone if figures.get(name)]
            words = name.replace("/", "_").split("_")
            merged = min if "min" in words else max if "max" in words else statistics.fmean
            if len(set(map(len, values))) == 1:
                own[name] = list(map(merged, zip(*values, strict=True)))
            elif values:
                own[name] = [value for each in values for value in each]


class ReadAhead:
    """A loss is divided by the tokens of all ranks. Their sum is started some steps early."""

    def __init__(self) -> None:
        self._batches: Iterator[Any] | None = None
        self._ready: deque[tuple[Any, Tensor | None, Any]] = deque()

    def holds_some_of(self, batches: Iterator[Any]) -> bool:
        return batches is self._batches and bool(self._ready)

    def take(
        self, batches: Iterator[Any], count: int, ahead: int, own_tokens: Callable[[Any], Any]
    ) -> tuple[list[Any], Tensor | None]:
        if batches is not self._batches:
            self._batches, self._ready = batches, deque()
        ahead = min(ahead, _MOST_BATCHES_AHEAD)
        if len(self._ready) < count + ahead:
            self._read(count + 2 * ahead - len(self._ready), own_tokens)
        taken = [self._ready.popleft() for _ in range(min(count, len(self._ready)))]
        for *_, work in taken:
            if work:
                work.wait()
        tokens = [each for _, each, _ in taken if each is not None]
        return [batch for batch, *_ in taken], torch.stack(tokens).sum(0) if tokens else None

    def _read(self, count: int, own_tokens: Callable[[Any], Any]) -> None:
        assert self._batches is not None
        batches = list(islice(self._batches, count))
        own = list(map(own_tokens, batches))
        if not own or own[0] is None:
            self._ready.extend((batch, None, None) for batch in batches)
            return
        work = dist.all_reduce(sums := torch.stack(own), async_op=True)
        self._ready.extend((batch, each, work) for batch, each in zip(batches, sums, strict=True))
