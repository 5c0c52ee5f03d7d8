"""A checksum of each tensor's bits, which is the same on any device."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module

import torch
from torch import Tensor

_CHUNK = 2**18
_WORDS = {1: torch.int8, 2: torch.int16}


def checksummer(tensors: Sequence[Tensor]) -> Callable[[], Tensor]:
    """`checksums` for every step, of flat weights. It holds their addresses, and reads once."""
    device = tensors[0].device.type
    if device not in ("cpu", "cuda"):
        return partial(checksums, tensors)
    return import_module(f"{__name__}_{device}").checksummer(tensors)


def checksums(tensors: Sequence[Tensor]) -> Tensor:
    """In plain torch: the definition, and the test oracle. They are on the first one's device."""
    return torch.stack([_checksum(tensor).to(tensors[0].device) for tensor in tensors])


def _checksum(tensor: Tensor) -> Tensor:
    """Each word's place counts, and its high bits reach the low ones, or signs would cancel."""
    words = tensor.detach().contiguous().view(-1).view(_WORDS.get(tensor.itemsize, torch.int32))
    total = torch.zeros((), dtype=torch.int32, device=words.device)
    odd = 2 * torch.arange(min(len(words), _CHUNK), dtype=torch.int32, device=words.device) + 1
    for start in range(0, len(words), _CHUNK):
        chunk = words[start : start + _CHUNK].int()
        places = odd[: len(chunk)] + 2 * (start % 2**29)
        total += ((chunk ^ chunk >> 16 & 0xFFFF) * places).sum(dtype=torch.int32)
    return total
