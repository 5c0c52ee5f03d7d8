"""Who talks to whom: workers form replicas, dense inside each and compressed between them."""

from collections.abc import Hashable, Sequence

import torch

from gsbp_ray.collective.channel import Channel
from gsbp_ray.collective.transport import NodeTransport, Transport
from gsbp_ray.errors import SetupError


def group_workers(nodes: Sequence[Hashable], workers_per_replica: int | None) -> list[list[int]]:
    """The ranks of each replica, given each rank's node."""
    if workers_per_replica is None:
        labels = nodes if len(set(nodes)) > 1 else range(len(nodes))
    elif len(nodes) % workers_per_replica:
        raise SetupError(
            f"workers_per_replica={workers_per_replica} does not divide the {len(nodes)} workers"
        )
    else:
        labels = [rank // workers_per_replica for rank in range(len(nodes))]
    replicas: dict[Hashable, list[int]] = {}
    for rank, label in enumerate(labels):
        replicas.setdefault(label, []).append(rank)
    return list(replicas.values())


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
        self.transport = transport
        self.setup_bytes = 0  # what this process sent before it had these channels
        self.world = Channel(transport, device)
        self._replicas = group_workers(self.world.gather_json(transport.node), workers_per_replica)
        self.intra_replica: Channel | None = None
        if len(self._replicas) < transport.world_size:
            transport = self._connect_nodes()
            self.intra_replica = Channel(transport.node_workers, device)
        self.exchange = Channel(transport, device)
        self.control = Channel(transport, device)

    def open_channel(self) -> Channel:
        """A channel between the replicas whose calls cannot interleave with any other's.

        All workers call it.
        """
        transport = self._connect_nodes() if self.intra_replica else self.transport.duplicate()
        return Channel(transport, self.world.device)

    def wait_seconds(self) -> float:
        intra_replica = self.intra_replica.waiting.seconds() if self.intra_replica else 0.0
        return self.exchange.waiting.seconds() + intra_replica

    def _connect_nodes(self) -> NodeTransport:
        transport, replicas = self.transport, self._replicas
        node = transport.split(replicas)
        assert node is not None
        leaders = transport.split([[ranks[0] for ranks in replicas]])
        index = next(i for i, ranks in enumerate(replicas) if transport.rank in ranks)
        return NodeTransport(node, leaders, index, len(replicas))
