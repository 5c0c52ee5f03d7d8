"""The blocks of 64 values into which a model is cut.

No block spans two tensors. Where a tensor is given a *width*, none spans two of its rows either, so
that a row which no gradient reaches never moves with its neighbour. A last block may be short.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import pad

from gsbp_ray.spec.wire_sizes import BLOCK

# The columns of `Blocks.table`, which has a row for each tensor. Its width may be its whole size.
FIRST_BLOCK, SIZE, OFFSET, WIDTH = range(COLUMNS := 4)


def blocks_in(size: int, width: int = 0) -> int:
    return size // width * blocks_in(width) if width else -(-size // BLOCK)


def count_blocks(sizes: Sequence[int], widths: Sequence[int]) -> int:
    return sum(map(blocks_in, sizes, widths))


def as_blocks(values: Tensor, width: int) -> Tensor:
    """A flat tensor with a row for each block, and zeros after the values of a short one."""
    rows = values.view(-1, width or len(values))
    return pad(rows, (0, -rows.shape[1] % BLOCK)).view(-1, BLOCK)


def as_flat(blocks: Tensor, size: int, width: int) -> Tensor:
    """What `as_blocks` was given."""
    width = width or size
    return blocks.view(size // width, -1)[:, :width].flatten()


class Blocks:
    """Where each block lies in its tensor, and in a flat tensor of all the model's values."""

    def __init__(
        self, sizes: Sequence[int], device: torch.device, widths: Sequence[int] = ()
    ) -> None:
        self.sizes, self.widths = list(sizes), list(widths) or [0] * len(sizes)
        whole = [width or size for size, width in zip(sizes, self.widths, strict=True)]
        # The kernels follow the table without a check of their own.
        if any(width < 1 or size % width for size, width in zip(sizes, whole, strict=True)):
            raise ValueError("a tensor's width does not divide its size")
        self.counts = list(map(blocks_in, sizes, self.widths))
        self.size, self.count, self.device = sum(sizes), sum(self.counts), device
        tensors = torch.arange(len(sizes), dtype=torch.int32, device=device)
        self.tensor_of = tensors.repeat_interleave(torch.tensor(self.counts, device=device))
        firsts, offsets = accumulate(self.counts, initial=0), accumulate(sizes, initial=0)
        rows = zip(firsts, sizes, offsets, whole, strict=False)
        self.table = torch.tensor([*rows], device=device)

    def locate(self, chosen: Tensor) -> tuple[Tensor, Tensor]:
        """Where these blocks start among the model's values, and their lengths."""
        first, _, offset, width = self.table[self.tensor_of[chosen]].unbind(1)
        in_a_row = (width + BLOCK - 1) // BLOCK
        row, start = (chosen - first) // in_a_row, (chosen - first) % in_a_row * BLOCK
        return offset + row * width + start, (width - start).clamp(max=BLOCK)

    def among(self, others: "Blocks") -> Tensor:
        """For each block, the one of `others` that holds its first value."""
        ours, theirs = (b.locate(torch.arange(b.count, device=b.device))[0] for b in (self, others))
        return torch.searchsorted(theirs, ours, right=True) - 1
