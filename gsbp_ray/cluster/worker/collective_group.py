"""A Ray collective backend over torch.distributed: NCCL on whole GPUs, and gloo otherwise.

Ray's own backends have no all-to-all, no asynchronous calls and no working timeout.
"""

from datetime import timedelta
from typing import Any, NoReturn

import ray
import torch.distributed as dist
from ray.util import collective
from ray.util.collective import types
from ray.util.collective.backend_registry import register_collective_backend
from ray.util.collective.collective_group.base_collective_group import BaseGroup

from gsbp_ray.transport.torch_transport import TorchTransport

BACKEND = "GSBP_TORCH"
GROUP_NAME = "gsbp"


class TorchGroup(BaseGroup, TorchTransport):
    """Our operations, on the process group that Ray Train has connected."""

    def __init__(self, world_size: int, rank: int, group_name: str) -> None:
        BaseGroup.__init__(self, world_size, rank, group_name)
        TorchTransport.__init__(self)

    @property
    def node(self) -> str:
        return ray.get_runtime_context().get_node_id()

    @classmethod
    def backend(cls) -> str:
        return BACKEND

    @classmethod
    def check_backend_availability(cls) -> bool:
        return dist.is_initialized()

    def _not_offered(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise NotImplementedError("this group offers the operations of gsbp-ray's Transport")

    # Ray's base class demands these. They would neither count bytes nor keep to the timeout.
    allreduce = reduce = allgather = reducescatter = _not_offered
    broadcast = barrier = send = recv = _not_offered


def join_group(timeout_s: float) -> TorchGroup:
    """Called once by every Ray Train worker."""
    register_collective_backend(BACKEND, TorchGroup)
    backend = getattr(types.Backend, BACKEND)
    collective.init_collective_group(dist.get_world_size(), dist.get_rank(), backend, GROUP_NAME)
    group = collective.get_group_handle(GROUP_NAME)
    group.timeout_s = timeout_s
    # NCCL and DDP keep to the group's own timeout, whatever a call asks for.
    set_timeout = getattr(dist, "set_timeout", None) or dist.distributed_c10d._set_pg_timeout
    set_timeout(timedelta(seconds=timeout_s))
    return group
