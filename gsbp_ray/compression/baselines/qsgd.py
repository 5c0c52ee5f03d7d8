"""QSGD (Alistarh et al., 2017): unbiased random rounding, sent to every other replica.

Values are scaled by the largest of their bucket of 512, and packed at 2, 4 or 8 bits.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from gsbp_ray.compression.method import GradientMethod, Setup

BUCKET = 512


class Qsgd(GradientMethod):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        buckets = -(-setup.size // BUCKET)
        for bits in (8, 4, 2):
            self.bytes_per_step = (self.channel.world_size - 1) * buckets * (4 + BUCKET * bits // 8)
            if self.bytes_per_step <= setup.budget:
                break
        self.levels = 2 ** (bits - 1) - 1  # on each side of zero
        self._mask = 2**bits - 1
        self._shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=setup.device)

    def average(self, gradient: Tensor) -> Tensor:
        buckets = pad(gradient, (0, -len(gradient) % BUCKET)).view(-1, BUCKET)
        scales = buckets.abs().amax(1, keepdim=True)
        exact = (buckets / scales).nan_to_num_(0) * self.levels
        uniform = torch.empty_like(exact).uniform_(generator=self.generator(shared=False))
        below = exact.floor()
        codes = (below + (uniform < exact - below) + self.levels).byte()
        packed = codes.view(len(codes), -1, len(self._shifts)) << self._shifts
        payload = torch.cat([scales.view(torch.uint8), packed.sum(2, dtype=torch.uint8)], 1)

        total = buckets.zero_()
        for row in self.channel.all_gather(payload):
            codes = (row[:, 4:, None] >> self._shifts & self._mask).flatten(1)
            total += (codes.float() - self.levels) * row[:, :4].contiguous().view(torch.float32)
        return total.flatten()[: len(gradient)].div_(self.levels * self.channel.world_size)
