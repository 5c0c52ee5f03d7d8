"""The totals of an exchange."""

from dataclasses import dataclass

from gsbp_ray.records import ratios


@dataclass(frozen=True)
class Stats:
    """One replica's totals since the first step. They carry over a save and load.

    Attributes:
        steps: The steps taken.
        bytes_sent: All that the method handed to the network in training steps.
        dense_bytes: What a ring all-reduce of fp32 gradients would have sent.
        other_bytes: What was sent outside the rounds: for the set-up, for evaluations and
            checkpoints, after an edit of the weights, and at the end.
        codec_seconds: The time that steps spent on compressing.
        wait_seconds: The time that steps spent waiting for the network and for slower peers.
        replicas: How many replicas exchange.
    """

    steps: int
    bytes_sent: int
    dense_bytes: int
    other_bytes: int
    codec_seconds: float
    wait_seconds: float
    replicas: int

    @property
    def compression_ratio(self) -> float | None:
        """Dense training's bytes over those of the steps. None until a step has sent any."""
        return self.dense_bytes / self.bytes_sent if self.bytes_sent else None

    @property
    def overall_ratio(self) -> float | None:
        """Dense training's bytes over all that were sent, `other_bytes` included."""
        return ratios.overall_ratio(self.dense_bytes, self.bytes_sent, self.other_bytes)
