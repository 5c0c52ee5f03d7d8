"""One training step of a job."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch

from gsbp_ray.training.parallel import Parallel
from gsbp_ray.workloads.task import Task


def take_step(
    task: Task, parallel: Parallel, parts: Sequence[tuple[Any, float]], rate: float, bf16: bool
) -> torch.Tensor:
    """`parts` are batches with their weights. Returns this worker's weighted loss."""
    optimizer, losses = parallel.optimizer, []
    parallel.set_rate(rate)
    optimizer.zero_grad()
    for number, (batch, weight) in enumerate(parts, start=1):
        is_last = number == len(parts)
        with nullcontext() if is_last else parallel.accumulating():
            with torch.autocast(task.device.type, torch.bfloat16, enabled=bf16):
                loss = weight * task.loss(parallel.forward, batch)
            with parallel.last_backward() if is_last else nullcontext():
                loss.backward()
        losses.append(loss.detach())
    if clip_norm := task.spec.optimizer.clip_norm:
        torch.nn.utils.clip_grad_norm_(parallel.model.parameters(), clip_norm)
    optimizer.step()
    return torch.stack(losses).sum()
