"""What each Ray Train worker runs."""

from typing import Any

import ray.train.torch
import torch

from gsbp_ray.cluster.failures import on_a_worker
from gsbp_ray.cluster.interruptions import Interruptions
from gsbp_ray.cluster.node_checks import open_shared_folder
from gsbp_ray.cluster.worker.collective_group import join_group
from gsbp_ray.records.causes import Interruption
from gsbp_ray.records.run import Run
from gsbp_ray.spec.sites import Address
from gsbp_ray.training.loop import Trainer


def train_worker(config: dict[str, Any]) -> Interruption:
    with on_a_worker():
        return _train(**config)


def _train(
    storage: str,
    run_id: str,
    run: Run,
    attempt: int,
    interruptions: Interruptions,
    threads: int,
    hub: Address | None,
) -> Interruption:
    folder, cluster = open_shared_folder(storage, run_id, run), run.spec.cluster
    torch.set_num_threads(threads)
    device = ray.train.torch.get_device() if cluster.use_gpu else torch.device("cpu")
    group = join_group(cluster.timeout_s)
    with interruptions.listening() as interruption:
        return Trainer(run, folder, group, device, attempt, interruption, hub).train()
