"""Lets one kernel call reach any block of any tensor, leaving the tensors where they are."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from gsbp_ray.compression.gsbp.kernels.wire import BLOCK

# The columns of `Blocks.table`, which has one row for each tensor.
SHARED_ADDRESS, LOCAL_ADDRESS, FIRST_BLOCK, SIZE = range(4)


class Momentum(NamedTuple):
    """The outer momentum, with a row for each block, or with none where the rule has none."""

    velocity: torch.Tensor  # u, with all 64 values even for a short block
    cooldown: torch.Tensor  # the landings that are still to be plain averages, after a restart

    @classmethod
    def at_rest(cls, blocks: int, device: torch.device) -> "Momentum":
        velocity = torch.zeros(blocks, BLOCK, dtype=torch.float32, device=device)
        return cls(velocity, torch.zeros(blocks, dtype=torch.int8, device=device))


class Blocks:
    """Two lists of flat fp32 tensors, cut alike: the global weights x and this replica's w.

    No block spans two tensors, so a tensor's last block may be short.
    """

    def __init__(self, sizes: Sequence[int], device: torch.device) -> None:
        self.sizes = list(sizes)
        self.counts = [-(-size // BLOCK) for size in sizes]
        self.count = sum(self.counts)
        self.device = device
        tensors = torch.arange(len(sizes), dtype=torch.int32, device=device)
        self.tensor_of = tensors.repeat_interleave(torch.tensor(self.counts, device=device))
        self.shared: Sequence[torch.Tensor] = []
        self.local: Sequence[torch.Tensor] = []
        self.table = torch.empty(0)
        self._addresses: list[int] = []

    def bind(self, shared: Sequence[torch.Tensor], local: Sequence[torch.Tensor]) -> None:
        """Point at these tensors. Cheap when they have not moved."""
        self.shared, self.local = shared, local
        addresses = [tensor.data_ptr() for tensor in (*shared, *local)]
        if addresses == self._addresses:
            return
        rows, first = [], 0
        for x, w, size, count in zip(shared, local, self.sizes, self.counts, strict=True):
            # The kernels follow raw addresses: a wrong tensor would corrupt memory.
            for tensor in (x, w):
                found = (tensor.shape, tensor.dtype, tensor.device, tensor.is_contiguous())
                if found != ((size,), torch.float32, self.tensor_of.device, True):
                    raise ValueError(f"expected {size} contiguous fp32 values, got {found}")
            rows.append((x.data_ptr(), w.data_ptr(), first, size))
            first += count
        self.table = torch.tensor(rows, dtype=torch.int64, device=self.device)
        self._addresses = addresses
