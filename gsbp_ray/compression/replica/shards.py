"""How the workers of one replica divide its state: by FSDP's shards, or tensor by tensor."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from gsbp_ray.compression.replica.equalizing import in_buckets
from gsbp_ray.compression.replica.parameters import Parameters
from gsbp_ray.compression.replica.sharding import ADVICE, keep_gradients_in_replica
from gsbp_ray.errors import SetupError
from gsbp_ray.transport.base import Transport
from gsbp_ray.transport.channel import Channel
from gsbp_ray.transport.membership import Membership
from gsbp_ray.transport.torch_transport import TorchTransport


@dataclass(frozen=True)
class Shards:
    """The workers that hold one replica's state between them."""

    workers: Channel
    # The ranks that hold the same part as this one, in the other replicas of a cluster.
    counterparts: Transport | None
    mesh: Any = None  # FSDP's. Without one, each worker has the whole model.

    @classmethod
    def of_fsdp(cls, model: nn.Module, mesh: Any, world: Channel, is_site: bool) -> "Shards":
        """All ranks call this and the next."""
        group, transport = mesh.get_group(mesh.ndim - 1), world.transport
        workers = Channel(TorchTransport(group, transport.timeout_s), world.device)
        if is_site:
            if mesh.size() != world.world_size:
                raise SetupError("a site is one replica, so its model's mesh needs all its ranks")
            return cls(workers, None, mesh)
        if mesh.ndim > 1:
            keep_gradients_in_replica(model)
        own = dist.get_process_group_ranks(group)
        places = world.gather_json([own, workers.rank, transport.node])
        meshes, positions, nodes = zip(*places, strict=True)
        if len(set(positions)) == 1:  # the script has given their group
            return cls(workers, transport, mesh)
        if len({len(ranks) for ranks in meshes}) > 1:
            raise SetupError("all nodes must shard the model over the same number of ranks")
        if all(ranks == own for ranks in meshes) and len(set(nodes)) > 1:
            raise SetupError(f"the model is sharded across nodes, so none has all of it. {ADVICE}")
        groups = [[r for r, at in enumerate(positions) if at == i] for i in range(len(own))]
        return cls(workers, transport.split(groups), mesh)

    @classmethod
    def of_state(
        cls, world: Channel, workers_per_replica: int | None, is_site: bool
    ) -> "Shards | None":
        """None where each worker is a replica."""
        if is_site:
            return cls(world, None) if world.world_size > 1 else None
        transport = world.transport
        groups = Membership.of(
            world.rank, world.gather_json(transport.node), workers_per_replica
        ).groups
        if len(groups) == world.world_size:
            return None
        if len({len(ranks) for ranks in groups}) > 1:
            raise SetupError("with share_state, all nodes must have the same number of workers")
        workers = transport.split(groups)
        assert workers
        return cls(Channel(workers, world.device), transport.split([*zip(*groups, strict=True)]))

    def held(
        self, named: Sequence[tuple[str, nn.Parameter]], trained: Collection[int] | None = None
    ) -> Parameters:
        """This worker's part of them."""
        whole = Parameters(named, trained)
        if self.mesh:
            return whole
        return Parameters(named, trained, self._owned(whole)[self.workers.rank])

    def spread(self, whole: Parameters) -> None:
        """Without FSDP: give all workers each tensor as its owner has it."""
        whole.refresh_views()
        views, rank = dict(zip(whole.places, whole.views, strict=True)), self.workers.rank
        streams = (in_buckets([views[p].view(torch.uint8) for p in o]) for o in self._owned(whole))
        for buckets in zip_longest(*streams, fillvalue=[]):
            lengths = [[len(part) for part in bucket] for bucket in buckets]
            sent = torch.empty(max(map(sum, lengths)), dtype=torch.uint8, device=whole.device)
            if buckets[rank]:
                torch.cat(buckets[rank], out=sent[: sum(lengths[rank])])
            for owner, row in enumerate(self.workers.all_gather(sent)):
                if owner != rank and (own := lengths[owner]):
                    torch._foreach_copy_(buckets[owner], row[: sum(own)].split(own))

    def _owned(self, whole: Parameters) -> list[list[int]]:
        """Each worker's places. The largest tensors go first, each to whoever has least."""
        if len(whole.places) < (count := self.workers.world_size):
            raise SetupError(
                f"share_state needs a tensor for each of {count} workers, and "
                f"{len(whole.places)} are trained"
            )
        owned: list[list[int]] = [[] for _ in range(count)]
        loads = [0] * count
        for place in sorted(whole.places, key=lambda place: -whole.all[place].numel()):
            owner = loads.index(min(loads))
            owned[owner].append(place)
            loads[owner] += whole.all[place].numel()
        return [sorted(places) for places in owned]
