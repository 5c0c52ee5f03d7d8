"""The dense average of gradients among the workers of one replica."""

from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial

import torch
from torch import Tensor

from gsbp_ray.compression.baselines.cast import Dense
from gsbp_ray.compression.checks.deferred_check import DeferredCheck
from gsbp_ray.compression.checks.status import FlagExchange
from gsbp_ray.compression.method import Setup
from gsbp_ray.compression.replica.equalizing import average_tensors
from gsbp_ray.compression.replica.gradients import average_gradients, dense_gradient
from gsbp_ray.compression.replica.parameters import Parameters, flat_view
from gsbp_ray.compression.sync.gradient_exchange import GradientExchange
from gsbp_ray.errors import RankMismatchError, SetupError
from gsbp_ray.transport.channel import Channel

BUCKET_BYTES = 25 * 2**20  # as in DDP
_NORM_TOLERANCE = 1e-4


class NodeAverage:
    """It runs in `step()`, unless `beside_backward` has done it already."""

    def __init__(self, channel: Channel, parameters: Parameters) -> None:
        self.channel, self._parameters = channel, parameters
        self._dense = Dense(Setup(channel, parameters.shapes, ratio=1, seed=0))
        self._exchange, self._flags = GradientExchange(self._dense), FlagExchange(channel)
        self._layout = list(_group_into_buckets(self._dense.setup.sizes))
        self._norms_agree = DeferredCheck()
        self._is_averaged = False
        # How often each parameter got a gradient in the last pass: reentrant checkpointing can
        # add to one several times. None until a pass has shown that.
        self._expected: Counter[int] | None = None

    def average(
        self, gradients: Sequence[Tensor], used: Sequence[bool], scaled: bool
    ) -> Sequence[bool]:
        """As `GradientExchange.average`."""
        is_averaged, self._is_averaged = self._is_averaged, False
        average = self._require_equal if is_averaged else partial(average_tensors, self.channel)
        return self._exchange.average(gradients, used, scaled, average)

    def announce_stop(self) -> None:
        """Answer the next exchange as a worker that has stopped."""
        self._flags.flush()
        self._norms_agree.flush()
        self._exchange.announce_stop(self.channel)

    @contextmanager
    def beside_backward(self) -> Iterator[Callable[[], None]]:
        """Each bucket starts as its gradients arrive. Yields what finishes the average."""
        tensors = self._parameters.tensors
        # First, so that a worker that has stopped never takes a bucket for the flags.
        self._exchange_flags([True] * len(tensors))
        buckets = _Buckets(self._dense, self._parameters, self._layout, self._expected)

        def wait(gradients: Sequence[Tensor], used: Sequence[bool]) -> Sequence[bool]:
            buckets.finish(gradients)
            return self._exchange_flags(used)

        def finish() -> None:
            average_gradients(tensors, wait, widens=False)
            self._expected, self._is_averaged = buckets.arrivals, True

        with ExitStack() as hooks:
            for index, tensor in enumerate(tensors):
                hook = partial(buckets.note_gradient, index)
                hooks.callback(tensor.register_post_accumulate_grad_hook(hook).remove)
            yield finish

    def _exchange_flags(self, used: Sequence[bool]) -> Sequence[bool]:
        """Overflows are left to `step()`, which knows whether a loss scale is in use."""
        overflowed = torch.zeros((), dtype=torch.bool, device=self.channel.device)
        return self._flags.exchange(overflowed, used, False, self._dense.steps)[1]

    def _require_equal(self, gradients: Sequence[Tensor]) -> None:
        norms = self.channel.all_gather(torch.nn.utils.get_total_norm(gradients).reshape(1))
        self._norms_agree.submit(norms.flatten(), _check_norms)


class _Buckets:
    """Those of one backward pass. All workers start the same ones, the last parameters first."""

    def __init__(
        self,
        dense: Dense,
        parameters: Parameters,
        layout: Sequence[list[int]],
        expected: Counter[int] | None,
    ) -> None:
        self._dense, self._parameters, self._expected = dense, parameters, expected
        self.arrivals: Counter[int] = Counter()
        self._waiting = deque(layout)
        self._started: list[tuple[list[int], Tensor, Callable[[], None]]] = []
        self._ready = 0  # how many parameters of the next bucket, from its first on

    def note_gradient(self, index: int, _: Tensor) -> None:
        if self._started and index >= self._started[-1][0][-1]:
            raise SetupError(
                f"{self._parameters.names[index]} got another gradient after its average had "
                "begun. Put only the last backward pass of a step inside overlap_backward()."
            )
        self.arrivals[index] += 1
        while self._waiting and self._next_is_ready():
            self._start_next()

    def finish(self, gradients: Sequence[Tensor]) -> None:
        """Writes the mean into these flat gradients."""
        while self._waiting:
            self._start_next()
        for indices, mean, wait in self._started:
            wait()
            parts = [gradients[index] for index in indices]
            torch._foreach_copy_(parts, mean.split([len(part) for part in parts]))

    def _next_is_ready(self) -> bool:
        if self._expected is None:
            return False
        for index in self._waiting[0][self._ready :]:
            if self.arrivals[index] < max(self._expected[index], 1):
                return False
            self._ready += 1
        return True

    def _start_next(self) -> None:
        indices, tensors, self._ready = self._waiting.popleft(), self._parameters.tensors, 0
        bucket = torch.cat([flat_view(dense_gradient(tensors[index])) for index in indices])
        self._started.append((indices, bucket, self._dense.start_average(bucket)))


def _group_into_buckets(sizes: Sequence[int]) -> Iterator[list[int]]:
    bucket, filled = [], 0
    for index in reversed(range(len(sizes))):
        bucket.append(index)
        filled += 4 * sizes[index]
        if filled >= BUCKET_BYTES or index == 0:
            yield bucket
            bucket, filled = [], 0


def _check_norms(norms: list[float]) -> None:
    if max(norms) > min(norms) * (1 + _NORM_TOLERANCE):
        raise RankMismatchError(
            "the workers of a node have different gradients after overlap_backward(). Put the "
            "last backward pass of a step inside it, and change the gradients alike on all ranks."
        )
