"""GSBP as its abstract describes it (Song et al., CVPR 2021). The formulas are our own.

A dense all-reduce now and then gives each coordinate's likelihood. In between, all replicas draw
the same coordinates by likelihood x prior, and a drawn coordinate's prior decays.
"""

import math

import torch
from torch import Tensor

from gsbp_ray.compression.baselines import shared_draws
from gsbp_ray.compression.baselines.randomk import RandomK
from gsbp_ray.compression.method import Setup
from gsbp_ray.spec.methods import GsbpPlainOptions

_TINY = 1e-30  # keeps coordinates with no gradient in the draw, in a random order


class GsbpPlain(RandomK):
    def __init__(self, setup: Setup, options: GsbpPlainOptions) -> None:
        super().__init__(setup)
        self.prior_decay = options.prior_decay
        # By default the refreshes get half of the budget.
        self.period = options.refresh_every or math.ceil(2 * setup.ratio)
        self.fit_count((setup.budget * self.period - setup.dense_bytes) / (self.period - 1))
        assert self.bytes_per_step is not None
        per_period = setup.dense_bytes + (self.period - 1) * self.bytes_per_step
        self.bytes_per_step = per_period / self.period
        self.state["posterior"] = setup.zeros()

    def average(self, gradient: Tensor) -> Tensor:
        residual, posterior = self.state["residual"], self.state["posterior"]
        residual += gradient
        if self.steps % self.period == 0:
            mean = self.channel.all_reduce(gradient.copy_(residual)).div_(self.channel.world_size)
            residual.zero_()
            torch.mul(mean, mean, out=posterior).add_(_TINY)
            return mean
        # The largest of posterior / uniform: each is drawn with probability
        # min(1, posterior / threshold), and the count is exact.
        generator = self.generator(shared=True)
        keys = posterior / shared_draws.uniform(self.setup.size, generator, self.setup.device)
        chosen = keys.topk(self.count, sorted=False).indices.sort().values
        posterior[chosen] *= self.prior_decay
        return self.send(chosen, out=gradient)
