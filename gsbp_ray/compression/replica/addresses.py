"""Lets Numba code reach a tensor by its address, which costs no call into torch."""

from typing import Any

import numba
from numba import types
from numba.extending import intrinsic

inlined = numba.njit(forceinline=True, error_model="numpy")


def compiled(signature: str) -> Any:
    """Compile on import, so that no training step pays for it."""
    return numba.njit(signature, cache=True, nogil=True, error_model="numpy")


@intrinsic
def pointer(context: Any, address: Any) -> Any:
    """For `numba.carray`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.int64), emit
