"""The mean of a dense tensor over the replicas, sent at a lower precision."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from gsbp_ray.collective.channel import Channel

_FLOATS = {"fp32": torch.float32, "bf16": torch.bfloat16}
# With "int4", a bucket travels as a bf16 scale, and one of 15 even levels for each value.
_BUCKET, _LEVELS, _SCALE_BYTES = 128, 7, 2


def group_bytes(values: int, precision: str, replicas: int) -> int:
    """What all replicas together send in `rounded_mean`."""
    if precision in _FLOATS:
        return 2 * (replicas - 1) * values * _FLOATS[precision].itemsize
    buckets = -(-values // (_BUCKET * replicas)) * replicas
    return 2 * (replicas - 1) * buckets * (_SCALE_BYTES + _BUCKET // 2)


def rounded_mean(channel: Channel, own: Tensor, precision: str) -> Tensor:
    """The same bits on every replica."""
    replicas = channel.world_size
    if precision in _FLOATS:
        return channel.all_reduce((own / replicas).to(_FLOATS[precision])).float()
    # Codes cannot be added on their way round a ring, so each replica averages one share.
    shares = pad(own, (0, -len(own) % (_BUCKET * replicas))).view(replicas, -1, _BUCKET)
    mean_of_share = _decode(channel.all_to_all(_encode(shares))).mean(0)
    return _decode(channel.all_gather(_encode(mean_of_share))).flatten()[: len(own)]


def _encode(buckets: Tensor) -> Tensor:
    scales = (buckets.abs().amax(-1, keepdim=True) / _LEVELS).bfloat16()
    codes = ((buckets / scales).nan_to_num_(0).round_().clamp_(-_LEVELS, _LEVELS) + _LEVELS).byte()
    return torch.cat([scales.view(torch.uint8), codes[..., ::2] | codes[..., 1::2] << 4], -1)


def _decode(records: Tensor) -> Tensor:
    scales = records[..., :_SCALE_BYTES].contiguous().view(torch.bfloat16)
    pairs = records[..., _SCALE_BYTES:]
    codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)
    return (codes.float() - _LEVELS) * scales
