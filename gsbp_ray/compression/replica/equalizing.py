"""Makes tensors equal on all ranks, exactly. Those that are equal already cost a checksum."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from gsbp_ray.compression.replica.checksums import checksums, weight_checksums
from gsbp_ray.errors import NonFiniteError
from gsbp_ray.transport.channel import Channel
from gsbp_ray.transport.links import Links

_BUCKET = 2**23  # values in one call: few round trips, and little memory


def differing(
    channel: Channel,
    tensors: Sequence[Tensor],
    read: Callable[[Sequence[Tensor]], Tensor] = checksums,
) -> list[bool]:
    """Which of them are not the same on all ranks."""
    if not tensors or channel.world_size == 1:
        return [False] * len(tensors)
    sums = channel.all_gather(read(tensors).to(channel.device))
    return (sums != sums[0]).any(0).tolist()


def differing_weights(channel: Channel, weights: Sequence[Tensor]) -> list[bool]:
    """As `differing`, in one pass over flat weights."""
    return differing(channel, weights, weight_checksums)


def diverged() -> NonFiniteError:
    return NonFiniteError(
        "the weights of a rank hold inf or NaN: training has diverged. A lower learning rate "
        "usually helps."
    )


def are_finite(tensors: Sequence[Tensor]) -> bool:
    return bool(torch.nn.utils.get_total_norm(tensors, torch.inf).isfinite())


def on_any_rank(channel: Channel, flags: Sequence[bool]) -> list[bool]:
    own = torch.tensor(flags, dtype=torch.uint8, device=channel.device)
    return channel.all_reduce(own, "max").bool().tolist()


def broadcast_tensors(
    channel: Channel,
    tensors: Iterable[Tensor],
    read: Callable[[Sequence[Tensor]], Tensor] = checksums,
) -> None:
    """Give every rank rank 0's values, whatever the tensors' type, layout and device."""
    tensors = [tensor for tensor in tensors if tensor.numel()]
    for tensor, differs in zip(tensors, differing(channel, tensors, read), strict=True):
        if differs:
            values = tensor.detach().to(channel.device).contiguous()
            channel.broadcast(values.view(-1).view(torch.uint8))
            tensor.detach().copy_(values)


def average_tensors(channel: Channel, tensors: Sequence[Tensor]) -> None:
    """They must be contiguous."""
    for bucket in in_buckets(tensors):
        flat = torch.cat([part.to(channel.device, torch.float32) for part in bucket])
        channel.all_reduce(flat).div_(channel.world_size)
        for part, mean in zip(bucket, flat.split([len(part) for part in bucket]), strict=True):
            part.copy_(mean)


def equalize_weights(links: Links, weights: Sequence[Tensor], edited: Sequence[bool]) -> None:
    """The replicas' mean, which keeps every convex constraint that they all keep.

    A mask is no such constraint: the mean of two masked tensors has fewer zeros than either. So
    a tensor that any rank has `edited`, and whose zeros differ between them, becomes rank 0's.
    """
    unequal = [i for i, differs in enumerate(differing_weights(links.world, weights)) if differs]
    masked = [index for index in unequal if edited[index]]
    other_masks = differing(links.world, [weights[index] == 0 for index in masked])
    copied = {index for index, differs in zip(masked, other_masks, strict=True) if differs}
    for index in sorted(copied):
        links.control.broadcast(weights[index])
    average_tensors(links.control, [weights[index] for index in unequal if index not in copied])
    if not are_finite([weights[index] for index in unequal]):
        raise diverged()


def in_buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    filled = 0
    for part in (part for tensor in tensors for part in tensor.detach().view(-1).split(_BUCKET)):
        if filled + len(part) > _BUCKET:
            yield bucket
            bucket, filled = [], 0
        bucket.append(part)
        filled += len(part)
    if bucket:
        yield bucket
