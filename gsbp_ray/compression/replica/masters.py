"""fp32 copies of half-precision parameters, in which updates too small for those add up."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module

from torch import Tensor

_CHUNK = 2**18


def absorber(masters: Sequence[Tensor], halves: Sequence[Tensor]) -> Callable[[], None]:
    """What adds to each flat master the step that its half took, and rounds the sum back.

    It holds the tensors' addresses. On a CPU or a GPU it makes one pass, and no temporary.
    """
    device = masters[0].device.type
    if device not in ("cpu", "cuda"):
        return partial(absorb_in_chunks, masters, halves)
    return import_module(f"{__name__}_{device}").absorber(masters, halves)


def absorb_in_chunks(masters: Sequence[Tensor], halves: Sequence[Tensor]) -> None:
    """In plain torch: the definition, and the test oracle."""
    for whole_master, whole_half in zip(masters, halves, strict=True):
        for master, half in zip(whole_master.split(_CHUNK), whole_half.split(_CHUNK), strict=True):
            half.copy_(master.add_(half.float() - master.to(half.dtype).float()))
