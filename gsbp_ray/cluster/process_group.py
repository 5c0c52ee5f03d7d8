"""A worker's side of the backend: Ray's own steps to join torch's process group, and to leave."""

import os

import ray.train
from ray.train.torch import config as ray_torch


def set_rank_variables() -> None:
    ray_torch._set_torch_distributed_env_vars()


def join(backend: str, meeting_place: str, timeout_s: int) -> None:
    context = ray.train.get_context()
    rank, world_size = context.get_world_rank(), context.get_world_size()
    # Ray's choice, 1, aborts a failed NCCL call, whose undefined result the step may then apply.
    # With torch's own default, 3, the call never completes and the process ends.
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "3"
    ray_torch._setup_torch_process_group(backend, rank, world_size, meeting_place, timeout_s)


def leave() -> None:
    ray_torch._shutdown_torch(destroy_process_group=ray.train.get_context().get_world_size() > 1)
