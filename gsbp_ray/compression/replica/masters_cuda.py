"""`masters.absorb_in_chunks`, as one Triton kernel for all tensors."""

# Triton reads annotations as its own types, so the kernels' arguments have none.
# mypy: allow-untyped-defs

from collections.abc import Callable, Sequence
from functools import partial

import torch
import triton
import triton.language as tl
from torch import Tensor

from gsbp_ray.compression.replica.triton_launch import launch

SPAN = tl.constexpr(4096)  # values for each program


def absorber(masters: Sequence[Tensor], halves: Sequence[Tensor]) -> Callable[[], None]:
    rows = [
        (master.data_ptr() + 4 * at, half.data_ptr() + 2 * at, len(half) - at, is_fp16)
        for master, half in zip(masters, halves, strict=True)
        for is_fp16 in [half.dtype == torch.float16]
        for at in range(0, len(half), SPAN.value)
    ]
    table = torch.tensor(rows, dtype=torch.int64, device=masters[0].device)
    return partial(launch, _absorb, len(rows), table)


@triton.jit
def _rounded(value):
    """The bits of the nearest bf16. Triton's interpreter would cut off, and not round."""
    bits = value.to(tl.int32, bitcast=True)
    return tl.where(value == value, bits + 0x7FFF + (bits >> 16 & 1) >> 16, 0x7FC0)


@triton.jit
def _widened(bits):
    return (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def _absorb(table):
    row, lane = table + 4 * tl.program_id(0), tl.arange(0, SPAN)
    master, live = tl.load(row).to(tl.pointer_type(tl.float32)) + lane, lane < tl.load(row + 2)
    value = tl.load(master, live, 0.0)
    if tl.load(row + 3) != 0:
        fp16 = tl.load(row + 1).to(tl.pointer_type(tl.float16)) + lane
        value += tl.load(fp16, live, 0.0).to(tl.float32) - value.to(tl.float16).to(tl.float32)
        tl.store(fp16, value.to(tl.float16), live)
    else:
        bf16 = tl.load(row + 1).to(tl.pointer_type(tl.int16)) + lane
        value += _widened(tl.load(bf16, live, 0)) - _widened(_rounded(value))
        tl.store(bf16, _rounded(value).to(tl.int16), live)
    tl.store(master, value, live)
