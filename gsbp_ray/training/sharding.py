"""`cluster.shard`: splits a job's model over the workers of each replica."""

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from gsbp_ray.errors import SetupError
from gsbp_ray.spec.job import JobSpec
from gsbp_ray.transport.channel import Channel
from gsbp_ray.transport.membership import Membership
from gsbp_ray.workloads.models.layers import move, repeated_layers


def shard(model: nn.Module, spec: JobSpec, world: Channel) -> None:
    """Layer by layer, so that no device ever holds all of it. All workers call it."""
    from torch.distributed.fsdp import fully_shard  # slow to import

    nodes, together = world.gather_json(world.transport.node), spec.compression.workers_per_replica
    if spec.sites or not (together or len(set(nodes)) > 1):
        together = world.world_size
    groups = Membership.of(world.rank, nodes, together).groups
    if len({len(ranks) for ranks in groups}) > 1:
        sizes = ", ".join(str(len(ranks)) for ranks in groups)
        raise SetupError(
            f"cluster.shard: the nodes must have as many workers each, and have {sizes}"
        )
    own, _ = dist.new_subgroups_by_enumeration([list(ranks) for ranks in groups])
    assert isinstance(own, dist.ProcessGroup)
    mesh = DeviceMesh.from_group(own, world.device.type)
    for part in *repeated_layers(model), model:
        move(part, world.device, widens=spec.model.base_dtype == "fp32")
        fully_shard(part, mesh=mesh)
