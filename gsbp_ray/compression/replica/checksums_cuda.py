"""`checksums.checksums`, as one Triton kernel for all tensors."""

# Triton reads annotations as its own types, so the kernels' arguments have none.
# mypy: allow-untyped-defs

from collections.abc import Callable, Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from gsbp_ray.compression.replica.triton_launch import launch

SPAN = tl.constexpr(8192)  # values for each program


def checksummer(tensors: Sequence[Tensor]) -> Callable[[], Tensor]:
    rows = [
        (tensor.data_ptr(), at, len(tensor), tensor.itemsize, index)
        for index, tensor in enumerate(tensors)
        for at in range(0, len(tensor), SPAN.value)
    ]
    table = torch.tensor(rows, dtype=torch.int64, device=tensors[0].device)

    def checksums() -> Tensor:
        found = torch.zeros(len(tensors), dtype=torch.int32, device=table.device)
        launch(_add_checksums, len(rows), table, found)
        return found

    return checksums


@triton.jit
def _add_checksums(table, found):
    row = table + 5 * tl.program_id(0)
    place = tl.load(row + 1) + tl.arange(0, SPAN)
    live = place < tl.load(row + 2)
    if tl.load(row + 3) == 2:
        word = tl.load(tl.load(row).to(tl.pointer_type(tl.int16)) + place, live, 0).to(tl.int32)
    else:
        word = tl.load(tl.load(row).to(tl.pointer_type(tl.int32)) + place, live, 0)
    odd = 2 * (place % 2**29).to(tl.int32) + 1
    terms = ((word ^ word >> 16 & 0xFFFF) * odd).to(tl.int64)  # the interpreter's sums cannot wrap
    tl.atomic_add(found + tl.load(row + 4), tl.sum(terms).to(tl.int32))
