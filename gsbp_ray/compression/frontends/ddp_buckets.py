"""Turns the buckets that DDP hands to a hook into steps of a gradient synchroniser."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from gsbp_ray.compression.baselines.cast import Dense
from gsbp_ray.compression.replica.parameters import flat_view, narrowed
from gsbp_ray.compression.sync.base import Average
from gsbp_ray.compression.sync.gradients import GradientSynchronizer


class Buckets(ABC):
    """Buckets wait for the last, which has no computation left to overlap with.

    State is keyed by parameter, since DDP regroups its buckets.
    """

    def __init__(self, synchronizer: GradientSynchronizer) -> None:
        self._synchronizer = synchronizer
        self._index: dict[Tensor, int] = {
            parameter: index for index, parameter in enumerate(synchronizer.parameters.tensors)
        }
        self._buckets: list[dist.GradBucket] = []
        self._futures: list[Future[Tensor]] = []
        # The last step's buckets, as parameter indices, where the result depends on them.
        self.layout: list[list[int]] = []

    def add(self, bucket: dist.GradBucket) -> Future[Tensor]:
        if not self._buckets:
            self._synchronizer.require_agreement()
        buffer = bucket.buffer()
        future: Future[Tensor] = Future(devices=[buffer.device] if buffer.is_cuda else None)
        self._buckets.append(bucket)
        self._futures.append(future)
        self._start(buffer)
        if bucket.is_last():
            try:
                self._synchronizer.step(self)
                for waiting, done in zip(self._futures, self._buckets, strict=True):
                    waiting.set_result(done.buffer())
            finally:
                self._buckets, self._futures = [], []
        return future

    def load_layout(self, layout: list[list[int]]) -> None:
        self.layout = layout

    @abstractmethod
    def average_gradients(self, average: Average, widens: bool) -> bool: ...

    def adjust_gradients(self, adjust: Callable[[], None]) -> None:
        raise NotImplementedError  # only a method on weights asks for it

    def apply(self) -> None:  # noqa: B027
        """The script steps its optimizer itself, after the backward pass."""

    def _start(self, buffer: Tensor) -> None:  # noqa: B027
        """A bucket has come."""

    def _views(self) -> list[Tensor]:
        """Each parameter's flat part of the buckets, in the model's order."""
        views = {
            parameter: flat_view(gradient)
            for bucket in self._buckets
            for parameter, gradient in zip(bucket.parameters(), bucket.gradients(), strict=True)
        }
        return [views[parameter] for parameter in self._index]


class CompressedBuckets(Buckets):
    """The method sees all gradients at once, free of any loss scale."""

    def __init__(
        self,
        synchronizer: GradientSynchronizer,
        scaler: torch.amp.GradScaler | None,
        may_be_unused: bool,
    ) -> None:
        super().__init__(synchronizer)
        self._scaler, self._may_be_unused = scaler, may_be_unused
        self._used: set[int] = set()
        if may_be_unused:
            for parameter, index in self._index.items():
                parameter.register_hook(partial(self._mark_used, index))

    def average_gradients(self, average: Average, widens: bool) -> bool:
        views = self._views()
        gradients = [view.float() for view in views]
        used = [not self._may_be_unused or index in self._used for index in range(len(views))]
        self._used.clear()

        # The method sees true gradients, so its residuals outlive a change of the loss scale.
        scale = self._scaler.get_scale() if self._scaler else 1
        if scale != 1:
            torch._foreach_div_(gradients, scale)
        # An overflow that a scaler may be waiting for reaches all ranks, as under DDP.
        average(gradients, used, self._scaler is None or self._scaler.is_enabled())
        if scale != 1:
            torch._foreach_mul_(gradients, scale)
        for view, gradient in zip(views, gradients, strict=True):
            if view is not gradient:
                view.copy_(narrowed(gradient, view.dtype))
        return True

    def _mark_used(self, index: int, gradient: Tensor) -> None:
        self._used.add(index)


class OverlappedBuckets(Buckets):
    """Each bucket's all-reduce starts as it comes, beside the rest of the backward pass."""

    def __init__(self, synchronizer: GradientSynchronizer) -> None:
        super().__init__(synchronizer)
        assert isinstance(synchronizer.method, Dense)
        self._method = synchronizer.method
        self._finishers: list[Callable[[], None]] = []
        self._replays_layout = False

    def load_layout(self, layout: list[list[int]]) -> None:
        # A ring's rounding depends on the buckets, and DDP's first step in a process has others.
        self.layout, self._replays_layout = layout, bool(layout)

    def average_gradients(self, average: Average, widens: bool) -> bool:
        if self._replays_layout:
            views, self._replays_layout = self._views(), False
            for indices in self.layout:
                parts = [views[index] for index in indices]
                mean = self._method.average(torch.cat(parts))
                torch._foreach_copy_(parts, mean.split([len(part) for part in parts]))
        else:
            self.layout = [[self._index[p] for p in b.parameters()] for b in self._buckets]
            while self._finishers:
                self._finishers.pop(0)()
        return True

    def _start(self, buffer: Tensor) -> None:
        if not self._replays_layout and self._synchronizer.averages_gradients:
            with self._synchronizer.exchanging():
                self._finishers.append(self._method.start_average(buffer))
