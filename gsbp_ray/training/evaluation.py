"""Scores the global model, with each validation sample counted once over all workers."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn

from gsbp_ray.compression.replica.buffers import running_statistics
from gsbp_ray.compression.replica.equalizing import average_tensors
from gsbp_ray.compression.replica.sharding import reshard
from gsbp_ray.training.batches import Loaders, load_batches
from gsbp_ray.training.precision import full_fp32
from gsbp_ray.transport.channel import Channel
from gsbp_ray.workloads.models.preparation import batch_norms
from gsbp_ray.workloads.task import Evaluation, Task, evaluating

CALIBRATION_BATCHES = 10


def calibrate_batch_norm(
    model: nn.Module, task: Task, batches: Iterable[Any], channel: Channel
) -> None:
    """Estimate the running statistics afresh: they were gathered under other, local weights."""
    momenta = {norm: norm.momentum for norm in batch_norms(model) if norm.training}
    if not momenta:
        return
    with evaluating(model), full_fp32():
        for norm in momenta:
            norm.reset_running_stats()
            norm.momentum = None  # a plain mean over the batches
            norm.train()
        for batch in batches:
            task.outputs(model, batch)
    for norm, momentum in momenta.items():
        norm.momentum = momentum
    average_tensors(channel, [t for norm in momenta for t in running_statistics(norm)])


def evaluate(
    model: nn.Module,
    task: Task,
    batch_size: int,
    channel: Channel,
    loaders: Loaders,
    watch: Callable[[Iterable[Any]], Iterable[Any]] = iter,
) -> Evaluation:
    """The batches pass through `watch`, which may break the evaluation off."""
    shard = torch.arange(len(task.data.validation))[channel.rank :: channel.world_size]
    orders = [(positions, 0) for positions in shard.split(batch_size) if len(positions)]
    with evaluating(model), full_fp32():
        batches = load_batches(task.validation_batch, orders, *loaders)
        if not task.spec.cluster.shard:
            return task.score(model, watch(batches), channel)
        most = math.ceil(math.ceil(len(task.data.validation) / channel.world_size) / batch_size)
        scores = task.score(
            model, _keeping_company(model, task, batches, most - len(orders)), channel
        )
    reshard(model)
    return scores


def _keeping_company(
    model: nn.Module, task: Task, batches: Iterable[Any], more: int
) -> Iterator[Any]:
    """Workers that hold shards must take as many forward passes each, so none breaks off."""
    yield from batches
    for _ in range(more):
        task.outputs(model, task.validation_batch(torch.arange(1)))
