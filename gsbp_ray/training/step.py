"""One training step of a job."""

from typing import Any

import torch

from gsbp_ray.training.parallel import Parallel
from gsbp_ray.workloads.task import Task


def take_step(task: Task, parallel: Parallel, batch: Any, rate: float, bf16: bool) -> torch.Tensor:
    """Returns this worker's loss."""
    optimizer = parallel.optimizer
    for group in optimizer.param_groups:
        group["lr"] = rate
    optimizer.zero_grad()
    with torch.autocast(task.device.type, torch.bfloat16, enabled=bf16):
        loss = task.loss(parallel.module, batch)
    loss.backward()
    if clip_norm := task.spec.optimizer.clip_norm:
        torch.nn.utils.clip_grad_norm_(parallel.model.parameters(), clip_norm)
    optimizer.step()
    return loss
