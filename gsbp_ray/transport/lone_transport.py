"""For a site with one worker, which then needs no process group."""

from collections.abc import Sequence
from typing import NoReturn

import torch
from torch import Tensor

from gsbp_ray.transport.base import Reduction, RoundLimits, Transport, Wait
from gsbp_ray.transport.membership import Membership


def _at_once() -> None:
    pass


def _no_peer() -> NoReturn:
    raise RuntimeError("a lone worker has no peer")


class LoneTransport(Transport):
    rank, world_size, node = 0, 1, ""

    def start_all_reduce(self, tensor: Tensor, reduction: Reduction) -> Wait:
        return _at_once

    def start_all_to_all(self, received: Tensor, sent: Tensor) -> Wait:
        received.copy_(sent)
        return _at_once

    start_all_gather = start_all_to_all

    def start_uneven_all_to_all(
        self, received: Tensor, sent: Tensor, received_sizes: list[int], sent_sizes: list[int]
    ) -> Wait:
        return self.start_all_to_all(received, sent)

    def start_broadcast(self, tensor: Tensor) -> Wait:
        return _at_once

    def start_send(self, tensor: Tensor, receiver: int, tag: int = 0) -> Wait:
        _no_peer()

    def start_receive(self, tensor: Tensor, sender: int, tag: int = 0) -> Wait:
        _no_peer()

    def open_round_link(self, device: torch.device, limits: RoundLimits) -> NoReturn:
        _no_peer()

    def split(self, groups: Sequence[Sequence[int]]) -> Transport:
        return self

    def join_replicas(self, membership: Membership) -> tuple[Transport, Transport]:
        return self, self

    def on_the_host(self) -> Transport:
        return self

    def await_setup(self, timeout_s: float) -> None:
        pass
