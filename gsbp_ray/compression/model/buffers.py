"""Buffers, such as batch-norm statistics, stay local in training and are shared for evaluation."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from gsbp_ray.collective.channel import Channel


def broadcast_tensors(channel: Channel, tensors: Iterable[Tensor]) -> None:
    """Give every rank rank 0's values, whatever the tensors' type, layout and device."""
    for tensor in tensors:
        if tensor.numel():
            values = tensor.detach().to(channel.device).contiguous()
            channel.broadcast(values.view(-1).view(torch.uint8))
            tensor.data.copy_(values)


def running_statistics(model: nn.Module) -> list[Tensor]:
    return [
        buffer
        for name, buffer in model.named_buffers()
        if name.rpartition(".")[2] in ("running_mean", "running_var")
    ]


def average_tensors(channel: Channel, tensors: list[Tensor]) -> None:
    if tensors:
        flat = torch.cat([tensor.flatten().to(channel.device, torch.float32) for tensor in tensors])
        channel.all_reduce(flat).div_(channel.world_size)
        for tensor, mean in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
            tensor.data.copy_(mean.view_as(tensor))


def saved_buffers(model: nn.Module) -> dict[str, Tensor]:
    """The buffers that the model's state holds. The others are caches, made by each rank."""
    saved = {id(value) for value in model.state_dict(keep_vars=True).values()}
    return {name: buffer for name, buffer in model.named_buffers() if id(buffer) in saved}


@contextmanager
def shared_buffers(model: nn.Module, channel: Channel) -> Iterator[None]:
    """Running statistics become the ranks' mean, and other buffers rank 0's, until the exit."""
    local = {name: buffer.clone() for name, buffer in saved_buffers(model).items()}
    statistics = running_statistics(model)
    averaged = {id(tensor) for tensor in statistics}
    try:
        average_tensors(channel, statistics)
        others = (b for b in saved_buffers(model).values() if id(b) not in averaged)
        broadcast_tensors(channel, others)
        yield
    finally:
        for name, values in local.items():
            model.get_buffer(name).data.copy_(values)
