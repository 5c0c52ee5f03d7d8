"""What methods share whose replicas train alone for some steps between two exchanges."""

import math
from abc import ABC
from collections.abc import Sequence

import torch
from torch import Tensor

from gsbp_ray.collective.channel import Channel
from gsbp_ray.compression.method import WeightMethod
from gsbp_ray.compression.roll_call import RollCall
from gsbp_ray.compression.rounded_mean import rounded_mean
from gsbp_ray.compression.weight_edits import warn_of_edit
from gsbp_ray.errors import NonFiniteError

_ROLL_CALL_BYTES = 8  # at most; the periods of saved runs rest on this figure


def call_roll(channel: Channel, steps: int) -> None:
    """Comes before each exchange."""
    roll_call = RollCall(channel)
    header = torch.zeros(3, dtype=torch.int16, device=channel.device)
    roll_call.with_payload(roll_call.empty_payload(), header, steps)
    roll_call.flush()


class PeriodicMethod(WeightMethod, ABC):
    def steps_to_afford(self, payload_bytes: float) -> int:
        """The fewest steps whose budget pays for one exchange."""
        roll_call_bytes = (self.channel.world_size - 1) * _ROLL_CALL_BYTES
        return math.ceil((payload_bytes + roll_call_bytes) / self.setup.budget)

    def note_load(self, weights: Sequence[Tensor]) -> None:
        warn_of_edit(self.residual_gain)

    def decline(self, channel: Channel) -> None:
        RollCall(channel).decline_payload(0, self.steps)

    def global_weights(self, channel: Channel, weights: Sequence[Tensor]) -> Sequence[Tensor]:
        """The mean as it is now, so that the steps since the last exchange count too."""
        return self.mean_weights(channel, weights, "fp32").split(self.setup.sizes)

    def mean_weights(self, channel: Channel, weights: Sequence[Tensor], precision: str) -> Tensor:
        # The change since the last exchange loses far less to rounding than the weights would.
        last = self.state["global_weights"]
        change = torch.cat(list(weights)).sub_(last)
        return self.checked(rounded_mean(channel, change, precision).add_(last))

    def checked(self, mean: Tensor) -> Tensor:
        if not mean.sum().isfinite():
            raise NonFiniteError(
                f"the weights of a rank hold inf or NaN after {self.steps} steps: training has "
                "diverged. A lower learning rate usually helps."
            )
        return mean
