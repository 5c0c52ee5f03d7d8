"""Local SGD (Stich, 2019): replicas train alone, and average their weights every H steps."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gsbp_ray.compression.method import Setup
from gsbp_ray.compression.methods.periodic import PeriodicMethod, call_roll
from gsbp_ray.compression.rounded_mean import group_bytes
from gsbp_ray.spec.methods import PrecisionOptions


class LocalSgd(PeriodicMethod):
    def __init__(self, setup: Setup, options: PrecisionOptions) -> None:
        super().__init__(setup)
        self._precision, replicas = options.precision, self.channel.world_size
        payload = group_bytes(setup.size, options.precision, replicas) / replicas
        self.period = self.steps_to_afford(payload)

    def synchronize(self, weights: Sequence[Tensor], learning_rate: float) -> None:
        if (self.steps + 1) % self.period == 0:
            call_roll(self.channel, self.steps)
            mean = self.mean_weights(self.channel, weights, self._precision)
            self.state["global_weights"].copy_(mean)
            torch._foreach_copy_(list(weights), self.shared)
