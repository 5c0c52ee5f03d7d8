"""Collective operations that count what they hand to the transport."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from gsbp_ray.transport.base import Reduction, Transport, Wait
from gsbp_ray.transport.stopwatch import Stopwatch

_PIECE_BYTES = 2**26


def ring_bytes(payload_bytes: float, world_size: int) -> float:
    """What each worker sends in a ring all-reduce of that payload."""
    return 2 * (world_size - 1) * payload_bytes / world_size


class Channel:
    """What a method talks through. All ranks must make the same calls, with the same shapes."""

    def __init__(self, transport: Transport, device: torch.device) -> None:
        self.transport = transport
        self.device = device
        self.rank = transport.rank
        self.world_size = transport.world_size
        self.calls = 0
        self.waiting = Stopwatch(device)
        # The sum over all workers is a whole number; one worker's share of a ring is not.
        self.group_bytes = 0

    @property
    def bytes_sent(self) -> int:
        return self.group_bytes // self.world_size

    def all_reduce(self, tensor: torch.Tensor, reduction: Reduction = "sum") -> torch.Tensor:
        """Reduce in place, and return the tensor."""
        self.start_all_reduce(tensor, reduction)()
        return tensor

    def start_all_reduce(self, tensor: torch.Tensor, reduction: Reduction = "sum") -> Wait:
        self._count(tensor, copies=2 * (self.world_size - 1))
        return self._timed(self.transport.start_all_reduce(tensor, reduction))

    def all_to_all(self, sent: torch.Tensor) -> torch.Tensor:
        """Row i of `sent` goes to rank i; row i of the result came from rank i."""
        self._count(sent, copies=self.world_size - 1)
        received = torch.empty_like(sent)
        with self.waiting.running():
            self.transport.start_all_to_all(received, sent)()
        return received

    def all_gather(self, sent: torch.Tensor) -> torch.Tensor:
        """Row i of the result is rank i's tensor."""
        return self.start_all_gather(sent)()

    def start_all_gather(self, sent: torch.Tensor) -> Callable[[], torch.Tensor]:
        self._count(sent, copies=self.world_size * (self.world_size - 1))
        received = sent.new_empty((self.world_size, *sent.shape))
        wait = self._timed(self.transport.start_all_gather(received, sent))

        def result() -> torch.Tensor:
            wait()
            return received

        return result

    def broadcast(self, tensor: torch.Tensor) -> torch.Tensor:
        """Overwrite the tensor with rank 0's, and return it."""
        self._count(tensor, copies=self.world_size - 1)
        self._timed(self.transport.start_broadcast(tensor))()
        return tensor

    def agree_on(self, topic: str, own: bytes) -> bytes:
        """As `Transport.agree_on`. Not all ranks need to call it."""
        self.group_bytes += self.world_size * len(own)
        return self.transport.agree_on(topic, own)

    def gather_json(self, value: Any) -> list[Any]:
        """Every rank's value, in rank order."""
        text = torch.tensor(list(json.dumps(value).encode()), dtype=torch.uint8, device=self.device)
        longest = int(self.all_reduce(torch.tensor([len(text)], device=self.device), "max"))
        padded = torch.nn.functional.pad(text, (0, longest - len(text)), value=ord(" "))
        return [json.loads(bytes(row)) for row in self.all_gather(padded).tolist()]

    def gather_bytes(self, content: bytes, everywhere: bool) -> list[bytes]:
        """Every rank's, on rank 0 or `everywhere`. They pass through the device in pieces."""
        sizes, ranks = self.gather_json(len(content)), range(self.world_size)
        receivers = ranks if everywhere else range(1)
        self.group_bytes += sum(sizes[s] for s in ranks for r in receivers if r != s)
        parts = [bytearray(content if rank == self.rank else b"") for rank in ranks]
        # As a collective call, since NCCL makes a communicator for each pair that sends messages.
        piece_bytes = _PIECE_BYTES // self.world_size
        for start in range(0, max(sizes), piece_bytes):
            lengths = [min(max(size - start, 0), piece_bytes) for size in sizes]
            to_each = [lengths[self.rank] * (r in receivers and r != self.rank) for r in ranks]
            from_each = [lengths[r] * (self.rank in receivers and r != self.rank) for r in ranks]
            piece = np.frombuffer(content[start : start + piece_bytes], np.uint8)
            sent = torch.from_numpy(np.tile(piece, sum(map(bool, to_each)))).to(self.device)
            received = sent.new_empty(sum(from_each))
            self.transport.start_uneven_all_to_all(received, sent, from_each, to_each)()
            for part, arrived in zip(parts, received.cpu().split(from_each), strict=True):
                part += arrived.numpy().data
        return list(map(bytes, parts)) if self.rank in receivers else []

    def _count(self, tensor: torch.Tensor, copies: int) -> None:
        if not tensor.is_contiguous():
            # Gloo would reduce the wrong elements, and say nothing.
            raise ValueError("a collective operation needs a contiguous tensor")
        self.calls += 1
        self.group_bytes += copies * tensor.nbytes

    def _timed(self, wait: Wait) -> Wait:
        def timed_wait() -> None:
            with self.waiting.running():
                wait()

        return timed_wait
