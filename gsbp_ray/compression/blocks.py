"""The blocks of 64 values into which a model is cut."""

from collections.abc import Sequence
from itertools import accumulate

import torch

BLOCK = 64
# The columns of `Blocks.table`, which has a row for each tensor.
FIRST_BLOCK, SIZE, OFFSET = range(COLUMNS := 3)


def blocks_in(size: int) -> int:
    return -(-size // BLOCK)


class Blocks:
    """Where each block lies in its tensor, and in a flat tensor of all the model's values.

    No block spans two tensors, so a tensor's last block may be short.
    """

    def __init__(self, sizes: Sequence[int], device: torch.device) -> None:
        self.sizes, self.counts = list(sizes), [blocks_in(size) for size in sizes]
        self.size, self.count, self.device = sum(sizes), sum(self.counts), device
        tensors = torch.arange(len(sizes), dtype=torch.int32, device=device)
        self.tensor_of = tensors.repeat_interleave(torch.tensor(self.counts, device=device))
        firsts, offsets = accumulate(self.counts, initial=0), accumulate(sizes, initial=0)
        self.table = torch.tensor([*zip(firsts, sizes, offsets, strict=False)], device=device)
