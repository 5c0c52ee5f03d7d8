"""What each Ray Train worker runs."""

from typing import Any

import ray.train.torch
import torch

from gsbp_ray.cluster.collective_group import join_group
from gsbp_ray.cluster.failures import JobError, explain
from gsbp_ray.errors import ExchangeError, SetupError
from gsbp_ray.runs.log_capture import log_to_stderr
from gsbp_ray.runs.storage import Storage, unshared_storage
from gsbp_ray.training.loop import Trainer


def train_worker(config: dict[str, Any]) -> None:
    log_to_stderr()
    try:
        _train(**config)
    except ExchangeError:
        raise
    except Exception as error:
        rank = ray.train.get_context().get_world_rank()
        raise JobError(explain(error, f"on rank {rank}")) from error


def _train(storage: str, run_id: str, attempt: int, threads: int) -> None:
    folder = Storage(storage).folder(run_id)
    run = folder.read_run()
    if run is None:
        raise SetupError(unshared_storage(storage))
    torch.set_num_threads(threads)
    device = ray.train.torch.get_device() if run.spec.cluster.use_gpu else torch.device("cpu")
    group = join_group(run.spec.cluster.timeout_s)
    Trainer(run, folder, group, device, attempt).train()
