"""`checksums.checksums`, as one Numba call for all tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import numba
import numpy as np
import torch
from numba import types
from numba.extending import intrinsic
from torch import Tensor


def checksummer(tensors: Sequence[Tensor]) -> Callable[[], Tensor]:
    table = np.array([(t.data_ptr(), len(t), t.itemsize) for t in tensors], dtype=np.int64)
    return lambda: torch.from_numpy(_checksums(table))


@intrinsic
def _pointer(context: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.int64), emit


@numba.njit(forceinline=True)
def _checksum(words: np.ndarray) -> np.uint32:
    """Numba widens every result, so the casts keep this in 32-bit vector lanes."""
    total, place = np.uint32(0), np.uint32(1)
    for index in range(len(words)):
        word = np.uint32(np.int32(words[index]))
        total = np.uint32(total + np.uint32(word ^ word >> np.uint32(16)) * place)
        place = np.uint32(place + np.uint32(2))
    return total


@numba.njit("i4[::1](i8[:, ::1])", cache=True, nogil=True)
def _checksums(table: np.ndarray) -> np.ndarray:
    found = np.empty(len(table), np.int32)
    for index, (address, count, itemsize) in enumerate(table):
        if itemsize == 2:
            found[index] = _checksum(numba.carray(_pointer(address), count, np.int16))
        else:
            found[index] = _checksum(numba.carray(_pointer(address), count, np.int32))
    return found
