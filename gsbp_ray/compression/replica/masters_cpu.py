"""`masters.absorb_in_chunks`, fused for bf16 with Numba, which has no fp16."""

from collections.abc import Callable, Sequence

import numba
import numpy as np
import torch
from torch import Tensor

from gsbp_ray.compression.replica.masters import absorb_in_chunks


def absorber(masters: Sequence[Tensor], halves: Sequence[Tensor]) -> Callable[[], None]:
    pairs = list(zip(masters, halves, strict=True))
    fp16 = [(master, half) for master, half in pairs if half.dtype == torch.float16]
    bf16 = [(m.numpy(), h.view(torch.uint16).numpy()) for m, h in pairs if h.dtype != torch.float16]

    def absorb() -> None:
        for master, half in bf16:
            _absorb(master, half)
        if fp16:
            absorb_in_chunks(*zip(*fp16, strict=True))

    return absorb


@numba.njit(forceinline=True)
def _rounded(value: np.float32) -> np.uint32:
    """The bits of the nearest bf16, in the upper half. Ties go to the even one."""
    bits = np.float32(value).view(np.uint32)
    nearest = np.uint32(bits + np.uint32(0x7FFF) + (bits >> np.uint32(16) & np.uint32(1)))
    return np.uint32(nearest & np.uint32(0xFFFF0000)) if value == value else np.uint32(0x7FC00000)


@numba.njit("void(f4[::1], u2[::1])", cache=True, nogil=True, error_model="numpy")
def _absorb(master: np.ndarray, half: np.ndarray) -> None:
    for index in range(len(master)):
        now = np.uint32(np.uint32(half[index]) << np.uint32(16)).view(np.float32)
        value = master[index] + (now - np.uint32(_rounded(master[index])).view(np.float32))
        master[index], half[index] = value, _rounded(value) >> np.uint32(16)
