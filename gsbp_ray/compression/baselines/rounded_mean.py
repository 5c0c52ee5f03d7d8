"""The mean of a dense tensor over the replicas, sent at a lower precision."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from gsbp_ray.compression.rounds.round import Layout, Round

_FLOATS = {"fp32": torch.float32, "bf16": torch.bfloat16}
# With "int4", a bucket travels as a bf16 scale, and one of 15 even levels for each value.
_BUCKET, _LEVELS, _SCALE_BYTES = 128, 7, 2


class RoundedMean:
    """Of up to so many `values`. The result has the same bits on every replica."""

    def __init__(self, values: int, precision: str, replicas: int) -> None:
        self._dtype, self._replicas = _FLOATS.get(precision), replicas
        unit, size = (
            (1, self._dtype.itemsize) if self._dtype else (_BUCKET, _SCALE_BYTES + _BUCKET // 2)
        )
        units = -(-values // (unit * replicas))
        self._padded = units * unit * replicas
        self.layout = Layout.in_shares(replicas, units * size)

    def write(self, round_: Round, own: Tensor) -> None:
        padded = pad(own, (0, self._padded - len(own))).view(self.layout.rows, -1)
        round_.payload.copy_(self._encode(padded))

    def reduce(self, rows: Tensor) -> Tensor:
        return self._encode(self._mean(rows)[None])[0]

    def read(self, round_: Round, values: int) -> Tensor:
        reduced = round_.reduced
        mean = self._mean(round_.received) if reduced is None else self._decode(reduced).flatten()
        return mean[:values]

    def _mean(self, rows: Tensor) -> Tensor:
        first, *others = self._decode(rows).div_(self._replicas)
        return sum(others, first)  # in one order on any processor

    def _encode(self, rows: Tensor) -> Tensor:
        if self._dtype:
            return rows.to(self._dtype).view(torch.uint8)
        buckets = rows.unflatten(1, (-1, _BUCKET))
        scales = (buckets.abs().amax(-1, keepdim=True) / _LEVELS).bfloat16()
        levels = (buckets / scales).nan_to_num_(0).round_().clamp_(-_LEVELS, _LEVELS)
        codes = (levels + _LEVELS).byte()
        pairs = codes[..., ::2] | codes[..., 1::2] << 4
        return torch.cat([scales.view(torch.uint8), pairs], -1).flatten(1)

    def _decode(self, rows: Tensor) -> Tensor:
        if self._dtype:
            return rows.clone(memory_format=torch.contiguous_format).view(self._dtype).float()
        records = rows.unflatten(1, (-1, _SCALE_BYTES + _BUCKET // 2))
        scales = records[..., :_SCALE_BYTES].contiguous().view(torch.bfloat16)
        pairs = records[..., _SCALE_BYTES:]
        codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)
        return ((codes.float() - _LEVELS) * scales).flatten(1)
