"""Rounds as collective calls on a GPU stream of their own, for NCCL.

NCCL demands one order of calls on all ranks. So the training thread queues all of a round when it
starts, and the GPU runs that beside the next steps.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from gsbp_ray.transport.base import Arrival, Reduce, RoundLink, Transport
from gsbp_ray.transport.channel import Channel


def on_this_stream(device: torch.device) -> AbstractContextManager[object]:
    """A context in which another thread's work on a GPU queues behind this thread's."""
    is_gpu = device.type == "cuda"
    return torch.cuda.stream(torch.cuda.current_stream(device)) if is_gpu else nullcontext()


class StreamLink(RoundLink):
    """Sends a round as an all-gather, or as an all-to-all and then an all-gather."""

    def __init__(self, replicas: Transport, device: torch.device) -> None:
        self._channel, self._device = Channel(replicas, device), device
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        # NCCL connects at the first call of each kind, which must not come in mid-run.
        rows = torch.zeros(replicas.world_size, 1, dtype=torch.uint8, device=device)
        self.start(rows, lambda received: received[0], at_once=True)()

    def start(self, sent: Tensor, reduce: Reduce | None, at_once: bool) -> Callable[[], Arrival]:
        if self._stream is None:
            arrival = self._exchange(sent, reduce)
            return lambda: arrival
        # This also keeps the allocator from reusing an earlier round's buffers too soon.
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        sent.record_stream(self._stream)
        with torch.cuda.stream(self._stream):
            arrival = self._exchange(sent, reduce)
            arrived = self._stream.record_event()

        def wait() -> Arrival:
            torch.cuda.current_stream(self._device).wait_event(arrived)
            return arrival

        return wait

    def _exchange(self, sent: Tensor, reduce: Reduce | None) -> Arrival:
        channel = self._channel
        received = channel.all_gather(sent[0]) if len(sent) == 1 else channel.all_to_all(sent)
        return Arrival(received, channel.all_gather(reduce(received)) if reduce else None)
