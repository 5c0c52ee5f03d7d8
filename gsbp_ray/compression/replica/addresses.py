"""Imports Numba, and lets its code reach a tensor by its address, with no call into torch."""

import builtins
from typing import Any
from unittest.mock import patch

_scripts_print = builtins.print


def print(*arguments: Any, **keywords: Any) -> None:
    _scripts_print(*arguments, **keywords)


# Scripts replace `print` to silence the other ranks, and Numba must find it again by its name.
with patch.object(
    builtins, "print", _scripts_print if type(_scripts_print) is type(len) else print
):
    import numba
    from numba import carray as carray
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
