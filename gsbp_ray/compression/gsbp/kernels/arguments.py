"""What the kernels take and give.

*Records* are uint8 tensors of the shape (owners, share, 17 or 9), whose last two dimensions are
contiguous. Owner i has the blocks `drawn[i * share : (i + 1) * share]`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gsbp_ray.compression.blocks import Blocks

CHECKSUM_LIMIT = 32749  # a prime that fits a field of the header
CHECKSUM_BITS = 2**62 - 1  # of a sum that may have wrapped
# The share of a drift that each landing forgets. Rounding to bf16 keeps the drifts from summing
# to zero exactly, and those errors must not add up.
DRIFT_DECAY = 2**-7

Allocate = Callable[[int, torch.dtype], Tensor]  # gives so many zeros


class Draw(NamedTuple):
    """The blocks of one round, which are in flight until it is closed."""

    blocks: Tensor  # their numbers, in rising order
    ages: Tensor
    checksum: Tensor | None = None  # one int64: the draw's salt, plus those numbers' squares


class Header(NamedTuple):
    """What `encode` writes before the records, in each of the `rows` that hold them."""

    rows: Tensor  # all zeros so far
    checksum: Any  # the draw's
    rate: int
    is_edited: Tensor | None  # one flag. If it is set, the records stay zeros.


class SharedTensors(NamedTuple):
    """The shared weights and the outer momentum, which is empty where the rule has none."""

    weights: Tensor  # x, flat and in fp32
    velocity: Tensor  # u, flat and in bf16
    cooldown: Tensor  # for each block, the landings that are still to be plain averages

    @classmethod
    def zeros(
        cls, blocks: Blocks, has_momentum: bool, allocate: Allocate | None = None
    ) -> "SharedTensors":
        def on_the_device(size: int, dtype: torch.dtype) -> Tensor:
            return torch.zeros(size, dtype=dtype, device=blocks.device)

        zeros = allocate or on_the_device
        return cls(
            zeros(blocks.size, torch.float32),
            zeros(blocks.size * has_momentum, torch.bfloat16),
            zeros(blocks.count * has_momentum, torch.int8),
        )


class RoundingError(NamedTuple):
    """What a hub's rounding of the mean has held back, at a byte a value."""

    counts: Tensor  # flat and in int8, of `wire.ERROR_UNITS` in their block's RMS
    scales: Tensor  # for each block, as in a record


class Mean(NamedTuple):
    """A round's update r: the sum of one or two sets of records, each times its share."""

    terms: Tensor  # of the shape (1 or 2, owners, share, 17 or 9)
    shares: tuple[float, ...] = (1.0,)


class Landing(NamedTuple):
    """A round that has arrived, as one replica sees it."""

    drawn: Tensor
    mean: Mean
    sent: Tensor | None = None  # the replica's own records q, if it took part
    # Where it reduced the blocks of the `owner`: every replica's records of those.
    received: Tensor | None = None
    owner: int = 0


class DriftUpdate(NamedTuple):
    """How a landing changes a replica's drift. All but `weight` is the same on all replicas."""

    drift: Tensor  # flat and in bf16
    scales: Tensor  # for each block
    gain: float  # at a learning rate of 1
    rate: Tensor  # the two bytes of the round's `log_rate`
    weight: float = 1.0  # of this replica's records in the mean, over that of an average one's
