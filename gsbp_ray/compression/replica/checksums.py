"""Checksums of tensors' bits, which are the same on any device."""

from collections.abc import Sequence
from importlib import import_module

import numpy as np
import torch
from torch import Tensor

# The columns of `Spans.table`. A span is a run of values of one tensor.
ADDRESS, START, STOP, ITEMSIZE, TENSOR = range(COLUMNS := 5)
LONGEST_SPAN = 4096
_SAMPLED_SPANS, _SAMPLED_VALUES = 16, 32
_CHUNK = 2**18
_WORDS = {1: torch.int8, 2: torch.int16}


def checksums(tensors: Sequence[Tensor]) -> Tensor:
    """In plain torch: the definition, for tensors of any kind, on the first one's device."""
    return torch.stack([_checksum(tensor).to(tensors[0].device) for tensor in tensors])


def weight_checksums(tensors: Sequence[Tensor]) -> Tensor:
    """`checksums` of flat weights on one device, in one pass."""
    return Spans(tensors).totals()


class Spans:
    """Parts of flat weights whose checksums one kernel takes. It holds the tensors' addresses."""

    def __init__(
        self, tensors: Sequence[Tensor], is_sample: bool = False, firsts: Sequence[int] = ()
    ) -> None:
        """A sample has all of a tensor that fits one span, and short spans across any other.

        Tensors that are parts of larger ones begin at `firsts` there, and their checksums add up.
        """
        rows, self.firsts = [], firsts or [0] * len(tensors)
        for index, tensor in enumerate(tensors):
            size, length = len(tensor), LONGEST_SPAN
            starts = np.arange(0, size, length)
            if is_sample and size > length:
                length = _SAMPLED_VALUES
                starts = np.linspace(0, size - length, _SAMPLED_SPANS, dtype=np.int64)
            stops = np.minimum(starts + length, size)
            first, itemsize = self.firsts[index], tensor.itemsize
            address = tensor.data_ptr() - first * itemsize
            columns = address, first + starts, first + stops, itemsize, index
            rows.append(np.stack(np.broadcast_arrays(*columns), 1))
        self.tensors, device = tensors, tensors[0].device
        self.table = torch.from_numpy(np.concatenate(rows)).to(device)
        self.sums = torch.zeros(len(self.table), dtype=torch.int32, device=device)
        is_fused = device.type in ("cpu", "cuda")
        self._kernel = import_module(
            f"{__name__}_{device.type}" if is_fused else __name__
        ).sum_spans

    def remember(self) -> None:
        self._kernel(self, None)

    def flag_changes(self, flags: Tensor) -> None:
        """Set the flag of each tensor that has changed since `remember`, and then the last too."""
        self._kernel(self, flags)

    def totals(self) -> Tensor:
        """Each tensor's checksum."""
        self.remember()
        totals = self.sums.new_zeros(len(self.tensors))
        return totals.index_add_(0, self.table[:, TENSOR], self.sums)


def sum_spans(spans: Spans, flags: Tensor | None) -> None:
    """In plain torch: store the spans' checksums, or with `flags`, compare them."""
    rows = spans.table.tolist()
    parts = ((spans.tensors[i][a - spans.firsts[i] :][: b - a], a) for _, a, b, _, i in rows)
    sums = torch.stack([_checksum(*part) for part in parts])
    if flags is None:
        spans.sums.copy_(sums)
    else:
        flags[spans.table[:, TENSOR][sums != spans.sums]] = True
        flags[-1] = flags.any()


def _checksum(tensor: Tensor, first: int = 0) -> Tensor:
    """Each word's place counts, and its high bits reach the low ones, or signs would cancel."""
    words = tensor.detach().contiguous().view(-1).view(_WORDS.get(tensor.itemsize, torch.int32))
    total = torch.zeros((), dtype=torch.int32, device=words.device)
    odd = 2 * torch.arange(min(len(words), _CHUNK), dtype=torch.int32, device=words.device) + 1
    for start in range(0, len(words), _CHUNK):
        chunk = words[start : start + _CHUNK].int()
        places = odd[: len(chunk)] + 2 * ((first + start) % 2**29)
        total += ((chunk ^ chunk >> 16 & 0xFFFF) * places).sum(dtype=torch.int32)
    return total
