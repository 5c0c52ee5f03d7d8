"""Local SGD (Stich, 2019): replicas train alone, and average their weights every H steps."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from gsbp_ray.collective.channel import Channel, ring_bytes
from gsbp_ray.compression.method import Setup, WeightMethod
from gsbp_ray.compression.roll_call import RollCall
from gsbp_ray.errors import NonFiniteError
from gsbp_ray.spec.methods import PrecisionOptions

_ROLL_CALL_BYTES = 8  # at most; the periods of saved runs rest on this figure


class LocalSgd(WeightMethod):
    def __init__(self, setup: Setup, options: PrecisionOptions) -> None:
        super().__init__(setup)
        self._wire_dtype = torch.bfloat16 if options.precision == "bf16" else torch.float32
        replicas = self.channel.world_size
        payload = ring_bytes(setup.size * self._wire_dtype.itemsize, replicas)
        self.period = math.ceil((payload + (replicas - 1) * _ROLL_CALL_BYTES) / setup.budget)

    def synchronize(self, weights: Sequence[Tensor], learning_rate: float) -> None:
        if (self.steps + 1) % self.period == 0:
            roll_call = RollCall(self.channel)
            header = torch.zeros(3, dtype=torch.int16, device=self.channel.device)
            roll_call.with_payload(roll_call.empty_payload(), header, self.steps)
            roll_call.flush()
            self.state["global_weights"].copy_(self._mean(self.channel, weights, self._wire_dtype))
            torch._foreach_copy_(list(weights), self.shared)

    def decline(self, channel: Channel) -> None:
        RollCall(channel).decline_payload(0, self.steps)

    def global_weights(self, channel: Channel, weights: Sequence[Tensor]) -> Sequence[Tensor]:
        """The mean as it is now, so that the steps since the last average count too."""
        return self._mean(channel, weights, torch.float32).split(self.setup.sizes)

    def _mean(self, channel: Channel, weights: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        # The change since the last average loses far less to rounding than the weights would.
        last = self.state["global_weights"]
        change = torch.cat(list(weights)).sub_(last).div_(channel.world_size)
        mean = channel.all_reduce(change.to(dtype)).float().add_(last)
        if not mean.sum().isfinite():
            raise NonFiniteError(
                f"the weights of a rank hold inf or NaN after {self.steps} steps: training has "
                "diverged. A lower learning rate usually helps."
            )
        return mean
