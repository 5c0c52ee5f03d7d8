"""Who talks to whom: dense inside each replica, and compressed between them."""

import torch

from gsbp_ray.transport.base import RoundLimits, RoundLink, Transport
from gsbp_ray.transport.channel import Channel
from gsbp_ray.transport.membership import Membership


class Links:
    """One worker's channels.

    - `exchange`: the method's traffic between replicas. Only this counts as `bytes_sent`.
    - `control`: the same peers, outside training steps.
    - `intra_replica`: the workers of this replica; None where every worker is its own replica.
    - `world`: all workers, for set-up and evaluation.
    """

    def __init__(
        self, transport: Transport, device: torch.device, workers_per_replica: int | None
    ) -> None:
        self._transport = self._between_replicas = transport
        self.setup_bytes = 0  # what this process sent before it had these channels
        self.world = Channel(transport, device)
        self._nodes = nodes = self.world.gather_json(transport.node)
        self.membership = Membership.of(transport.rank, nodes, workers_per_replica)
        self.intra_replica: Channel | None = None
        if self.membership.replicas < self.membership.workers:
            self._between_replicas, inside = transport.join_replicas(self.membership)
            self.intra_replica = Channel(inside, device)
        self.exchange = Channel(self._between_replicas, device)
        self.control = Channel(self._between_replicas, device)

    def open_round_link(self, limits: RoundLimits) -> RoundLink:
        """Between the replicas. All workers call it."""
        return self._between_replicas.open_round_link(self.world.device, limits)

    def open_host_channel(self) -> Channel:
        """As `world`, but so that reading a message does not wait for a GPU. All workers call it.

        Between machines it is `world`, since gloo may not find the interface that NCCL has.
        """
        if self.world.device.type == "cpu" or len(set(self._nodes)) > 1:
            return self.world
        on_host = self._transport.on_the_host()
        return Channel(on_host, torch.device("cpu")) if on_host else self.world

    def remote_ranks(self) -> list[int]:
        """The workers of the other replicas, by their numbers in torch's default group."""
        own = self.membership.groups[self.membership.replica]
        return [r for i, r in enumerate(self._transport.ranks_in_default_group()) if i not in own]

    def wait_seconds(self) -> float:
        intra_replica = self.intra_replica.waiting.seconds() if self.intra_replica else 0.0
        return self.exchange.waiting.seconds() + intra_replica
