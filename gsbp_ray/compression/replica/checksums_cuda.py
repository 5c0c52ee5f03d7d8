"""`checksums.sum_spans`, as one Triton kernel."""

# Triton reads annotations as its own types, so the kernels' arguments have none.
# mypy: allow-untyped-defs

import triton
import triton.language as tl
from torch import Tensor

from gsbp_ray.compression.replica import checksums as c
from gsbp_ray.compression.replica.triton_launch import launch

ADDRESS, START, STOP = tl.constexpr(c.ADDRESS), tl.constexpr(c.START), tl.constexpr(c.STOP)
ITEMSIZE, TENSOR = tl.constexpr(c.ITEMSIZE), tl.constexpr(c.TENSOR)
COLUMNS, LONGEST_SPAN = tl.constexpr(c.COLUMNS), tl.constexpr(c.LONGEST_SPAN)


def sum_spans(spans: c.Spans, flags: Tensor | None) -> None:
    launch(_sum_spans, spans.sums.numel(), spans.table, spans.sums, flags, len(spans.tensors))


@triton.jit
def _sum_spans(table, sums, flags, tensors):
    span = tl.program_id(0)
    row = table + COLUMNS * span
    address, place = tl.load(row + ADDRESS), tl.load(row + START) + tl.arange(0, LONGEST_SPAN)
    live = place < tl.load(row + STOP)
    if tl.load(row + ITEMSIZE) == 2:
        word = tl.load(address.to(tl.pointer_type(tl.int16)) + place, live, 0).to(tl.int32)
    else:
        word = tl.load(address.to(tl.pointer_type(tl.int32)) + place, live, 0)
    odd = 2 * (place % 2**29).to(tl.int32) + 1
    terms = ((word ^ word >> 16 & 0xFFFF) * odd).to(tl.int64)  # the interpreter's sums cannot wrap
    found = tl.sum(terms).to(tl.int32)
    if flags is None:
        tl.store(sums + span, found)
    elif found != tl.load(sums + span):  # as a store's mask, Triton 3.2's interpreter misreads it
        tl.store(flags + tl.load(row + TENSOR), 1)
        tl.store(flags + tensors, 1)
