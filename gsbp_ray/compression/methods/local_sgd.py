"""Local SGD (Stich, 2019): replicas train alone, and average their weights every H steps."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gsbp_ray.collective.channel import ring_bytes
from gsbp_ray.compression.method import Setup
from gsbp_ray.compression.methods.periodic import PeriodicMethod
from gsbp_ray.spec.methods import PrecisionOptions


class LocalSgd(PeriodicMethod):
    def __init__(self, setup: Setup, options: PrecisionOptions) -> None:
        super().__init__(setup)
        self._wire_dtype = torch.bfloat16 if options.precision == "bf16" else torch.float32
        payload = ring_bytes(setup.size * self._wire_dtype.itemsize, self.channel.world_size)
        self.period = self.steps_to_afford(payload)

    def synchronize(self, weights: Sequence[Tensor], learning_rate: float) -> None:
        if (self.steps + 1) % self.period == 0:
            self.call_roll()
            mean = self.mean_weights(self.channel, weights, self._wire_dtype)
            self.state["global_weights"].copy_(mean)
            torch._foreach_copy_(list(weights), self.shared)
