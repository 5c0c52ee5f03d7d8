"""Random-k with error feedback (Stich, Cordonnier and Jaggi, 2018).

All replicas draw the same coordinates from a shared seed, so only values travel, by all-reduce.
The draw runs on the model's device.
"""

import torch
from torch import Tensor

from gsbp_ray.compression.baselines import shared_draws
from gsbp_ray.compression.method import GradientMethod, Setup
from gsbp_ray.errors import RankMismatchError
from gsbp_ray.transport.channel import ring_bytes


class RandomK(GradientMethod):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.state["residual"] = setup.zeros()
        self.fit_count(setup.budget)

    def fit_count(self, budget: float) -> None:
        per_value = ring_bytes(4, self.channel.world_size)
        # One more value carries a checksum of the draw.
        self.count = min(max(int(budget // per_value) - 1, 1), self.setup.size)
        self.bytes_per_step = (self.count + 1) * per_value

    def average(self, gradient: Tensor) -> Tensor:
        self.state["residual"] += gradient
        generator = self.generator(shared=True)
        chosen = shared_draws.spread(self.count, self.setup.size, generator, gradient.device)
        return self.send(chosen, out=gradient)

    def send(self, chosen: Tensor, out: Tensor) -> Tensor:
        """Average the residual at the coordinates that all replicas chose."""
        residual, replicas = self.state["residual"], self.channel.world_size
        checksum = (chosen.sum() % 4093).float().view(1)
        total = self.channel.all_reduce(torch.cat([residual[chosen], checksum]))
        if total[-1] != checksum * replicas:
            raise RankMismatchError(
                f"at step {self.steps + 1}, the draw of rank {self.channel.rank} differs from "
                "the others'. Do all ranks run the same torch, and load states of the same run?"
            )
        residual.index_fill_(0, chosen, 0)
        return out.zero_().index_copy_(0, chosen, total[:-1] / replicas)
