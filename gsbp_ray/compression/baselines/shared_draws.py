"""Random numbers that are made on the model's device, and are the same on every kind of device.

torch's own generators for GPUs give numbers that depend on the card's size.
"""

import torch
from torch import Tensor

_MASK = 2**32 - 1
_MULTIPLIER = 0x45D9F3B  # of a well-known 32-bit mixer; its products fit in 63 bits


def uniform(count: int, generator: torch.Generator, device: torch.device) -> Tensor:
    """In (0, 1]. The `generator`, on the CPU, gives only the key."""
    bits = torch.arange(count, device=device)
    for key in torch.randint(_MASK, (3,), generator=generator).tolist():
        bits.bitwise_xor_(bits >> 16).bitwise_xor_(key).mul_(_MULTIPLIER).bitwise_and_(_MASK)
    return (bits >> 8).add_(1).float().mul_(2**-24)


def spread(count: int, limit: int, generator: torch.Generator, device: torch.device) -> Tensor:
    """`count` different indices under `limit`, each of which is as likely as any other.

    One comes from each of `count` even stretches, which start at a random place.
    """
    edges = torch.arange(count + 1, device=device) * limit // count
    offsets = (edges.diff() * uniform(count, generator, device)).ceil_().long() - 1
    return (edges[:-1] + offsets + int(torch.randint(limit, (), generator=generator))) % limit
