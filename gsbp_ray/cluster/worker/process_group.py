"""A worker's side of the backend: it joins torch's process group, and leaves it."""

import os
from datetime import timedelta

import ray.train
import torch.distributed as dist

from gsbp_ray.cluster.worker.rank_variables import rank_variables


def set_rank_variables() -> None:
    os.environ.update(rank_variables())


def join(backend: str, meeting_place: str, timeout_s: int) -> None:
    context = ray.train.get_context()
    # Ray's choice, 1, aborts a failed NCCL call, whose undefined result the step may then apply.
    # With torch's own default, 3, the call never completes and the process ends.
    os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] = "3"
    rank, world_size = context.get_world_rank(), context.get_world_size()
    dist.init_process_group(backend, meeting_place, timedelta(seconds=timeout_s), world_size, rank)


def leave() -> None:
    if dist.is_initialized() and dist.get_world_size() > 1:
        dist.destroy_process_group()
