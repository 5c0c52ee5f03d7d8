"""How a block of 64 values travels: 17 bytes or 9, the same on every device.

    byte 0       the block's RMS in quarter octaves, or ZERO, or NON_FINITE
    bytes 1-8    bit j is set where value j is negative
    bytes 9-16   bit j is set where value j lies more than one step from zero

A value decodes to 0.5 or 1.5 steps, with its sign; a step is 1.05 x RMS. A record of one bit a
value ends after the signs, and its values decode to 0.75 steps.

Two bits leave 12% of a Gaussian block's energy unsent, and up to 94% where one value dominates.
"""

from functools import cache

import torch

from gsbp_ray.spec.wire_sizes import record_size as record_size

SIGNS_AT = 1
LARGE_AT = 9
ONE_BIT_LEVEL = 0.75

# Both decode to zeros. ZERO also stands for an RMS under 4e-15, which stays in the residual.
ZERO = 0
NON_FINITE = 255
LARGEST = 254  # an RMS of 46,341; a larger one is cut to this
UNIT = 192  # an RMS of 1
TINY = 1e-36  # far under the square of any value but zero
ERROR_UNITS = 16  # in the RMS of what a hub's rounding has left of a block
CUT_LEVELS = 64  # an owner's cut is rounded, so that the order of its sums hardly ever matters

# The scale comes from the bits of the fp32 mean square, so that no logarithm is involved:
# two codes for each power of two, and one more past each of the mantissas 2^0.25 and 2^0.75.
EXPONENT_OFFSET = UNIT - 2 * 127
FIRST_MANTISSA = round((2**0.25 - 1) * 2**23)
SECOND_MANTISSA = round((2**0.75 - 1) * 2**23)


@cache
def step_table(device: torch.device) -> torch.Tensor:
    """The step of each scale byte."""
    steps = [1.05 * 2 ** ((scale - UNIT) / 4) for scale in range(1, LARGEST + 1)]
    return torch.tensor([0.0, *steps, 0.0], dtype=torch.float32, device=device)
