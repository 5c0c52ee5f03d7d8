"""What compression asks of a network. `torch_transport` gives it over a torch process group."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from gsbp_ray.transport.membership import Membership

DEFAULT_TIMEOUT_S = 300.0
Reduction = Literal["sum", "max"]
Wait = Callable[[], None]
# Takes a row of bytes from each replica, and returns one.
Reduce = Callable[[Tensor], Tensor]


class Arrival(NamedTuple):
    """Both have a row of bytes from each replica."""

    received: Tensor
    reduced: Tensor | None


class RoundLimits(NamedTuple):
    """What a link must be ready for."""

    row_bytes: int  # the longest
    in_flight: int
    reduces: bool


class RoundLink(ABC):
    """Carries the rounds of one method between the replicas. All start them in the same order."""

    # Whether a replica may answer with shorter rows than the others send.
    takes_short_rows = False

    @abstractmethod
    def start(self, sent: Tensor, reduce: Reduce | None, at_once: bool) -> Callable[[], Arrival]:
        """Start a round, and return what waits for it. That may be called more than once.

        Args:
            sent: Bytes: one row for all replicas, or a row for each.
            reduce: If given, each replica passes what came through it, and all get the results.
                It may run beside the training step.
            at_once: The caller will wait before it computes anything more.
        """


class Transport(ABC):
    """Each `start_` operation returns at once, with a function that waits for its end."""

    timeout_s = DEFAULT_TIMEOUT_S

    @property
    @abstractmethod
    def rank(self) -> int: ...

    @property
    @abstractmethod
    def world_size(self) -> int: ...

    @property
    @abstractmethod
    def node(self) -> str:
        """The same text on all ranks of one machine."""

    @abstractmethod
    def start_all_reduce(self, tensor: Tensor, reduction: Reduction) -> Wait: ...

    @abstractmethod
    def start_all_to_all(self, received: Tensor, sent: Tensor) -> Wait: ...

    @abstractmethod
    def start_uneven_all_to_all(
        self, received: Tensor, sent: Tensor, received_sizes: list[int], sent_sizes: list[int]
    ) -> Wait: ...

    @abstractmethod
    def start_all_gather(self, received: Tensor, sent: Tensor) -> Wait: ...

    @abstractmethod
    def start_broadcast(self, tensor: Tensor) -> Wait:
        """From rank 0."""

    @abstractmethod
    def start_send(self, tensor: Tensor, receiver: int, tag: int = 0) -> Wait: ...

    @abstractmethod
    def start_receive(self, tensor: Tensor, sender: int, tag: int = 0) -> Wait: ...

    @abstractmethod
    def open_round_link(self, device: torch.device, limits: RoundLimits) -> RoundLink:
        """All ranks call it."""

    @abstractmethod
    def split(self, groups: Sequence[Sequence[int]]) -> "Transport | None":
        """Join each list of ranks, and return this rank's transport. All ranks call it."""

    @abstractmethod
    def join_replicas(self, membership: Membership) -> tuple["Transport", "Transport"]:
        """A transport whose ranks are the replicas, and one inside this worker's replica."""

    @abstractmethod
    def on_the_host(self) -> "Transport | None":
        """The same ranks, on one machine, for the host's tensors, if any. All of them call it."""

    def agree_on(self, topic: str, own: bytes) -> bytes:
        """The same for all ranks that ask about a topic, which need not be all: rank 0's if it
        asks about as soon as the others, or else the first one's."""
        return own

    def ranks_in_default_group(self) -> list[int]:
        """Each rank's number there. None have one, unless it is one of torch's groups."""
        return []

    @abstractmethod
    def await_setup(self, timeout_s: float) -> None:
        """Wait for all ranks, for longer than an exchange may."""
