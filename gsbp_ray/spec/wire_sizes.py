"""The sizes in which `gsbp` sends, for those who count its bytes without torch."""

BLOCK = 64  # values
FEW_REPLICAS = 4  # up to so many, Adam's rounds have two bits a value
# Under this ratio, blocks are drawn so often that one bit a value and an overshoot gain nothing.
LOW_RATIO = 70.0


def record_size(bits: int) -> int:
    """Of one block: a byte for its scale, and so many bits for each value."""
    return 1 + bits * BLOCK // 8
