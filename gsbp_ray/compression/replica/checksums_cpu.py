"""`checksums.sum_spans`, as one Numba call."""

import numpy as np
from torch import Tensor

from gsbp_ray.compression.replica.addresses import carray, compiled, inlined, pointer
from gsbp_ray.compression.replica.checksums import COLUMNS, Spans


def sum_spans(spans: Spans, flags: Tensor | None) -> None:
    outputs = spans.sums.data_ptr(), 0 if flags is None else flags.data_ptr(), len(spans.tensors)
    _sum_spans(spans.table.data_ptr(), spans.sums.numel(), *outputs)


@inlined
def _checksum(words: np.ndarray, first: int) -> np.int32:
    """Numba widens every result, so the casts keep this in 32-bit vector lanes."""
    total, place = np.uint32(0), np.uint32(2 * (first % 2**29) + 1)
    for index in range(len(words)):
        word = np.uint32(np.int32(words[index]))
        total = np.uint32(total + np.uint32(word ^ word >> np.uint32(16)) * place)
        place = np.uint32(place + np.uint32(2))
    return np.int32(total)


@compiled("void(i8, i8, i8, i8, i8)")
def _sum_spans(table_at: int, spans: int, sums_at: int, flags_at: int, tensors: int) -> None:
    table = carray(pointer(table_at), (spans, COLUMNS), np.int64)
    sums = carray(pointer(sums_at), spans, np.int32)
    flags = carray(pointer(flags_at), tensors + 1, np.bool_)
    for span in range(spans):
        address, start, stop, itemsize, tensor = table[span]
        words = pointer(address + start * itemsize)
        if itemsize == 2:
            found = _checksum(carray(words, stop - start, np.int16), start)
        else:
            found = _checksum(carray(words, stop - start, np.int32), start)
        if not flags_at:
            sums[span] = found
        elif found != sums[span]:
            flags[tensor] = flags[tensors] = True
