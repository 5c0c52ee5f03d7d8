"""A run's two ratios. That of all bytes is derived from the byte counts, and never stored."""

OVERALL_RATIO = "Dense training's bytes over all that were sent, in the steps and outside them."
STEPS_RATIO = "Dense training's bytes over those that the steps alone sent."


def overall_ratio(
    dense_bytes: float | None, bytes_sent: float | None, other_bytes: float | None
) -> float | None:
    """None until a step has sent any bytes, and where a count is not known."""
    if dense_bytes is None or other_bytes is None or not bytes_sent:
        return None
    return dense_bytes / (bytes_sent + other_bytes)
