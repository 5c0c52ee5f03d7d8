"""Top-k with error feedback (Stich, Cordonnier and Jaggi, 2018).

Each replica sends the largest values of its residual, with their indices, to all the others.
A value travels as bf16, and its rounding error stays in the residual.
"""

from bisect import bisect_right

import torch
from torch import Tensor

from gsbp_ray.compression.baselines.sparse_coding import IndexCode
from gsbp_ray.compression.method import GradientMethod, Setup


class TopK(GradientMethod):
    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.state["residual"] = setup.zeros()
        counts = range(1, self.setup.size + 1)
        self.count = max(bisect_right(counts, self.setup.budget, key=self.bytes_at), 1)
        self.bytes_per_step = self.bytes_at(self.count)

    def bytes_at(self, count: int) -> int:
        code = IndexCode(count, self.setup.size)
        payload = 2 * count + code.size
        return (self.channel.world_size - 1) * payload

    def average(self, gradient: Tensor) -> Tensor:
        self.state["residual"] += gradient
        return self.send_largest(self.count, out=gradient)[0]

    def send_largest(self, count: int, out: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the mean of what all replicas sent, and the indices that this one sent."""
        residual = self.state["residual"]
        chosen = residual.abs().topk(count, sorted=False).indices.sort().values
        values = residual[chosen].bfloat16()
        residual[chosen] -= values
        out.zero_()
        # One replica at a time: a fixed order of additions gives everyone the same bits.
        for indices, received in zip(*self._gather(chosen, values), strict=True):
            out.index_add_(0, indices, received.float())
        return out.div_(self.channel.world_size), chosen

    def _gather(self, chosen: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Every replica's indices and values, a row for each."""
        code = IndexCode(len(chosen), self.setup.size)
        rows = self.channel.all_gather(torch.cat([values.view(torch.uint8), code.encode(chosen)]))
        received, indices = rows.split([values.nbytes, code.size], 1)
        return code.decode(indices), received.contiguous().view(torch.bfloat16)
