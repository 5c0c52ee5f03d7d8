"""Rounds over gloo, in which a message takes one trip.

gloo's sender waits to hear that its receiver is ready, so a collective call costs a round trip.
Here each receive is posted rounds before its message is sent, and that word has long arrived.
"""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from gsbp_ray.transport.base import Arrival, Reduce, RoundLimits, RoundLink, Transport, Wait
from gsbp_ray.transport.stream_link import on_this_stream

# A link has a tag for each of its two phases and their relays, in so many rounds running.
_TAGS_PER_ROUND, _ROUNDS = 4, 32
_FIRST_TAG = 2**20  # far from those that scripts choose
_links_opened = 0


class _Phase(NamedTuple):
    """One message from each replica to each other."""

    tag: int
    buffer: Tensor
    rows: tuple[Tensor, ...]  # its rows
    waits: list[Wait]


class PostedLink(RoundLink):
    """Sends a round as one message to each peer, whose receive is posted already."""

    takes_short_rows = True

    def __init__(
        self,
        replicas: Transport,
        peers: Transport | None,
        node: Transport | None,
        device: torch.device,
        limits: RoundLimits,
    ) -> None:
        """Where a `node` is one replica, only its first worker has `peers`, and relays."""
        self._rank, self._replicas = replicas.rank, replicas.world_size
        self._peers, self._node, self._device = peers, node, device
        self._others = [r for r in range(self._replicas) if r != self._rank] if peers else []
        self._row_bytes, self._first_tag = limits.row_bytes, _agree_on_tags(replicas)
        self._posted: list[deque[_Phase]] = [deque() for _ in range(1 + limits.reduces)]
        self._counts = [0, 0]
        for phase in range(len(self._posted)):
            for _ in range(limits.in_flight + 1):
                self._post(phase)
        # Its threads start only when needed. They keep a round's buffers until gloo has done
        # with them, even if the script drops its optimizer or ends.
        self._threads = ThreadPoolExecutor(limits.in_flight, "gsbp-round")

    def start(self, sent: Tensor, reduce: Reduce | None, at_once: bool) -> Callable[[], Arrival]:
        first, second = self._take(0), self._take(1) if reduce else None
        finish_first, on_stream = self._send(first, sent.cpu()), on_this_stream(self._device)

        def finish() -> Arrival:
            with on_stream:
                received = finish_first()
                if not (reduce and second):
                    return Arrival(received, None)
                return Arrival(received, self._send(second, reduce(received).cpu())())

        if not at_once:
            return self._threads.submit(finish).result
        return partial(_run_once, finish, Future())

    def _take(self, phase: int) -> _Phase:
        self._post(phase)
        return self._posted[phase].popleft()

    def _post(self, phase: int) -> None:
        tag = self._first_tag + self._counts[phase] % _ROUNDS * _TAGS_PER_ROUND + 2 * phase
        self._counts[phase] += 1
        buffer = torch.empty(self._replicas, self._row_bytes, dtype=torch.uint8, device="cpu")
        peers, rows = self._peers, buffer.unbind()
        waits = [peers.start_receive(rows[r], r, tag) for r in self._others] if peers else []
        self._posted[phase].append(_Phase(tag, buffer, rows, waits))

    def _send(self, phase: _Phase, sent: Tensor) -> Callable[[], Tensor]:
        """`sent` is one row for all, or a row for each."""
        peers, length = self._peers, sent.shape[-1]
        rows = (sent,) * self._replicas if sent.numel() == length else sent.unbind()
        sends = [peers.start_send(rows[r], r, phase.tag) for r in self._others] if peers else []

        def finish() -> Tensor:
            for wait in *phase.waits, *sends:
                wait()
            received, own = phase.buffer, phase.rows[self._rank]
            if length < self._row_bytes:
                received, own = received[:, :length], own[:length]
            own.copy_(rows[self._rank].view(-1))
            return self._relay(received, phase.tag + 1).to(self._device)

        return finish

    def _relay(self, received: Tensor, tag: int) -> Tensor:
        """By messages, since collective calls from several threads could interleave."""
        if not (node := self._node):
            return received
        received = received.contiguous()
        if node.rank:
            node.start_receive(received, 0, tag)()
        else:
            for wait in [node.start_send(received, r, tag) for r in range(1, node.world_size)]:
                wait()
        return received


def _agree_on_tags(replicas: Transport) -> int:
    """Links share their group with each other, so each takes tags that none has had."""
    global _links_opened
    number = torch.tensor([_links_opened], device="cpu")
    replicas.start_all_reduce(number, "max")()
    _links_opened = max(_links_opened, int(number)) + 1
    return _FIRST_TAG + int(number) * _TAGS_PER_ROUND * _ROUNDS


def _run_once(finish: Callable[[], Arrival], outcome: Future[Arrival]) -> Arrival:
    if not outcome.done():
        try:
            outcome.set_result(finish())
        except Exception as error:
            outcome.set_exception(error)
    return outcome.result()
