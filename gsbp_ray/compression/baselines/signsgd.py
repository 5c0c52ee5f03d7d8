"""signSGD with majority vote (Bernstein et al., 2018). Each replica counts a share of the votes.

The result is +1 or -1 for every value, so it needs a far lower learning rate than SGD.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from gsbp_ray.compression.gsbp.kernels.reference import pack_bits, unpack_bits
from gsbp_ray.compression.method import GradientMethod, Setup


class SignSgd(GradientMethod):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        replicas = self.channel.world_size
        self._padding = -setup.size % (8 * replicas)
        self.bytes_per_step = 2 * (replicas - 1) * (setup.size + self._padding) // (8 * replicas)

    def average(self, gradient: Tensor) -> Tensor:
        # One bit cannot say zero. Zeros and ties go up and down in turn, so they do not drift.
        odd, replicas = self.steps % 2, self.channel.world_size
        negative = pad(gradient <= 0 if odd else gradient < 0, (0, self._padding))
        ballots = self.channel.all_to_all(pack_bits(negative).view(replicas, -1))
        votes = unpack_bits(ballots).sum(0, dtype=torch.int32)
        result = self.channel.all_gather(pack_bits(2 * votes + odd > replicas))
        return gradient.copy_(unpack_bits(result.flatten())[: len(gradient)]).mul_(-2).add_(1)
