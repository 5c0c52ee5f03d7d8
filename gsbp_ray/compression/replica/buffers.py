"""Buffers, such as batch-norm statistics, stay local in training and are shared for evaluation."""

from itertools import filterfalse

import torch
from torch import Tensor, nn

from gsbp_ray.compression.replica.equalizing import average_tensors, broadcast_tensors
from gsbp_ray.compression.replica.rank_local import is_rank_local
from gsbp_ray.transport.channel import Channel


def is_running_statistic(name: str) -> bool:
    return name.rpartition(".")[2] in ("running_mean", "running_var")


def running_statistics(model: nn.Module) -> list[Tensor]:
    return [buffer for name, buffer in model.named_buffers() if is_running_statistic(name)]


def saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    """The buffers that the model's state holds. The others are caches, made by each rank."""
    saved = {id(value) for value in model.state_dict(keep_vars=True).values()}
    return {name: buffer for name, buffer in model.named_buffers() if id(buffer) in saved}


def share_buffers(model: nn.Module, channel: Channel) -> None:
    """Running statistics become the mean of the ranks' finite ones, and other buffers rank 0's."""
    statistics = [tensor for tensor in running_statistics(model) if not is_rank_local(tensor)]
    if statistics:
        is_finite = torch.stack([tensor.isfinite().all() for tensor in statistics])
        shares = is_finite.float()
        for tensor, counts in zip(statistics, is_finite, strict=True):
            tensor.masked_fill_(~counts, 0)
        average_tensors(channel, [*statistics, shares])
        torch._foreach_div_(statistics, shares.unbind())
    averaged = {id(tensor) for tensor in statistics}
    others = (b for b in saved_buffers(model).values() if id(b) not in averaged)
    broadcast_tensors(channel, filterfalse(is_rank_local, others))
