"""Keeps the zeros that no gradient reaches, such as a padding row's or a pruned layer's.

A block has one scale, so a landing would move them along with their neighbours.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from gsbp_ray.compression.gsbp.kernels.wire import BLOCK
from gsbp_ray.compression.replica.parameters import to_host

_CHUNK = 2**20
# Trained weights hold a stray zero now and then, which is no reason to watch their tensor.
_LEAST_IN_A_BLOCK = 2


class KeptZeros:
    """The exchange moves a hidden value in each zero's place.

    Merely putting the zeros back would be an edit in every step, which outer momentum amplifies.
    """

    def __init__(self) -> None:
        # For each tensor that has any: where their blocks begin, and the values from there on.
        self._hidden: dict[int, tuple[int, Tensor]] = {}

    def find(self, weights: Sequence[Tensor], indices: Sequence[int]) -> None:
        for index in indices:
            counts = torch.cat([_zeros(part).sum(1) for part in weights[index].split(_CHUNK)])
            self._hidden.pop(index, None)
            if len(blocks := (counts >= _LEAST_IN_A_BLOCK).nonzero()):
                start, stop = BLOCK * int(blocks[0]), BLOCK * (int(blocks[-1]) + 1)
                self._hidden[index] = start, torch.zeros_like(weights[index][start:stop])

    @contextmanager
    def kept(self, weights: Sequence[Tensor]) -> Iterator[None]:
        """Around the exchange. Those that this replica's steps have left at zero stay zero."""
        parts = [(self._span(i, weights[i]), hidden) for i, (_, hidden) in self._hidden.items()]
        masks = [_mask(part) for part, _ in parts]
        for part, hidden in parts:
            part += hidden
        yield
        for (part, hidden), mask in zip(parts, masks, strict=True):
            torch.mul(part, mask, out=hidden)
            part.masked_fill_(mask, 0)

    def with_hidden(self, weights: Sequence[Tensor]) -> list[Tensor]:
        """The weights as `kept` shows them, but without changing any."""
        shown = list(weights)
        for index, (_, hidden) in self._hidden.items():
            shown[index] = weights[index].clone()
            self._span(index, shown[index]).add_(hidden)
        return shown

    def copy(self, index: int, source: Tensor, target: Tensor) -> None:
        """Give `target` the zeros that `source` keeps."""
        if index in self._hidden:
            self._span(index, target).masked_fill_(_mask(self._span(index, source)), 0)

    def state_dict(self) -> dict[int, Any]:
        return {i: (start, to_host(hidden)) for i, (start, hidden) in self._hidden.items()}

    def load_state_dict(self, state: dict[int, Any], device: torch.device) -> None:
        self._hidden = {i: (start, t.to(device, copy=True)) for i, (start, t) in state.items()}

    def _span(self, index: int, tensor: Tensor) -> Tensor:
        start, hidden = self._hidden[index]
        return tensor[start : start + len(hidden)]


def _mask(values: Tensor) -> Tensor:
    return _zeros(values).flatten()[: len(values)]


def _zeros(values: Tensor) -> Tensor:
    """By blocks. One that is all zeros moves only if another replica trains it, so it is free."""
    others = pad(values != 0, (0, -len(values) % BLOCK)).view(-1, BLOCK)
    zeros = pad(values == 0, (0, -len(values) % BLOCK)).view(-1, BLOCK)
    return zeros & others.any(1, keepdim=True)
