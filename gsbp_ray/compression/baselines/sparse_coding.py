"""Packs small numbers into bits, and the sorted indices of a sparse vector into few of them."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad


def packed_size(count: int, bits: int) -> int:
    return -(-count * bits // 8)


def pack(numbers: Tensor, bits: int) -> Tensor:
    """The lowest `bits` bits of each number, as bytes. Each row starts a new byte."""
    digits = (numbers[..., None] >> _places(bits, numbers) & 1).byte().flatten(-2)
    octets = pad(digits, (0, -digits.shape[-1] % 8)).unflatten(-1, (-1, 8))
    return (octets << _places(8, octets)).sum(-1, dtype=torch.uint8)


def unpack(packed: Tensor, count: int, bits: int) -> Tensor:
    digits = (packed[..., None] >> _places(8, packed) & 1).flatten(-2)[..., : count * bits]
    digits = digits.unflatten(-1, (count, bits)).long()
    return (digits << _places(bits, digits)).sum(-1)


@dataclass(frozen=True)
class IndexCode:
    """The code of Elias and Fano, for rows of `count` rising indices that are under `limit`.

    An index takes about 2 + log2(limit / count) bits, wherever the others lie.
    """

    count: int
    limit: int

    @property
    def size(self) -> int:
        """In bytes, for one row."""
        return packed_size(self.count, self._low_bits) + packed_size(self._marks, 1)

    def encode(self, indices: Tensor) -> Tensor:
        # The low bits travel as they are. The high ones rise, so a unary code of their steps fits.
        marks = indices.new_zeros((*indices.shape[:-1], self._marks), dtype=torch.uint8)
        marks.scatter_(-1, (indices >> self._low_bits) + _places(self.count, indices), 1)
        return torch.cat([pack(indices, self._low_bits), pack(marks, 1)], -1)

    def decode(self, packed: Tensor) -> Tensor:
        split = packed_size(self.count, self._low_bits)
        low = unpack(packed[..., :split], self.count, self._low_bits)
        marks_so_far = unpack(packed[..., split:], self._marks, 1).cumsum(-1)
        order = _places(self.count, low).expand_as(low).contiguous()
        return (torch.searchsorted(marks_so_far, order, right=True) - order) << self._low_bits | low

    @property
    def _low_bits(self) -> int:
        return max((self.limit // self.count).bit_length() - 1, 1)

    @property
    def _marks(self) -> int:
        return self.count + (self.limit - 1 >> self._low_bits)


def _places(count: int, like: Tensor) -> Tensor:
    return torch.arange(count, dtype=like.dtype, device=like.device)
