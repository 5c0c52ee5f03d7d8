"""PowerSGD (Vogels, Karimireddy and Jaggi, 2019).

A warm-started power iteration gives each weight matrix a low-rank approximation P Q^T, with error
feedback. As in the authors' library, a step updates and sends one of the two factors, in turn.
Vectors, and matrices too small to gain, are sent whole.
"""

import bisect

import torch
from torch import Tensor

from gsbp_ray.compression.method import GradientMethod, Setup
from gsbp_ray.spec.methods import PrecisionOptions
from gsbp_ray.transport.channel import ring_bytes


class PowerSgd(GradientMethod):
    def __init__(self, setup: Setup, options: PrecisionOptions) -> None:
        super().__init__(setup)
        self._wire_dtype = torch.bfloat16 if options.precision == "bf16" else torch.float32
        rows = [shape[0] if len(shape) > 1 else 1 for shape in setup.shapes]
        self._matrices = [(n, size // n) for n, size in zip(rows, setup.sizes, strict=True)]
        self.state["residual"] = setup.zeros()
        ranks = range(1, max(map(min, self._matrices)) + 1)
        self.rank = max(bisect.bisect_right(ranks, self.setup.budget, key=self._bytes_at), 1)
        self.bytes_per_step = self._bytes_at(self.rank)
        self._low_rank = [i for i, m in enumerate(self._matrices) if self.rank < min(m)]
        generator = self.generator(shared=True)
        for index in self._low_rank:
            n, m = self._matrices[index]
            for name, length in ("p", n), ("q", m):
                factor = torch.randn(length, self.rank, generator=generator)
                self.state[f"{name}{index}"] = factor.to(self.setup.device)

    def average(self, gradient: Tensor) -> Tensor:
        inputs = self._as_matrices(self.state["residual"].add_(gradient))
        outputs = self._as_matrices(gradient)
        for index, mean in enumerate(self._update_one(inputs, outputs)):
            if index not in self._low_rank:
                outputs[index].copy_(mean)
                inputs[index].zero_()
        return gradient

    def _update_one(self, inputs: list[Tensor], outputs: list[Tensor]) -> list[Tensor]:
        """Returns the means of what was sent, a tensor for each parameter."""
        sent, turns = list(inputs), {}
        for index in self._low_rank:
            matrix, output = inputs[index], outputs[index]
            updated, fixed = self.state[f"p{index}"], self.state[f"q{index}"]
            # The smaller factor goes first, so that no total is over the budget.
            if (len(updated) > len(fixed)) != bool(self.steps % 2):
                matrix, output, updated, fixed = matrix.T, output.T, fixed, updated
            basis = torch.linalg.qr(fixed).Q
            sent[index] = matrix @ basis
            matrix -= sent[index] @ basis.T
            turns[index] = output, updated, basis
        means = self._mean(sent)
        for index, (output, updated, basis) in turns.items():
            output.copy_(means[index] @ basis.T)
            _warm_start(updated, means[index])
        return means

    def _bytes_at(self, rank: int) -> float:
        """On average, a step sends half of the two factors."""
        values = sum(rank * (n + m) / 2 if rank < min(n, m) else n * m for n, m in self._matrices)
        return ring_bytes(values * self._wire_dtype.itemsize, self.channel.world_size)

    def _as_matrices(self, flat: Tensor) -> list[Tensor]:
        parts = flat.split(self.setup.sizes)
        return [part.view(shape) for part, shape in zip(parts, self._matrices, strict=True)]

    def _mean(self, tensors: list[Tensor]) -> list[Tensor]:
        """All of them in one all-reduce."""
        flat = torch.cat([tensor.flatten() for tensor in tensors]).div_(self.channel.world_size)
        flat = self.channel.all_reduce(flat.to(self._wire_dtype)).float()
        parts = flat.split([tensor.numel() for tensor in tensors])
        return [part.view(tensor.shape) for part, tensor in zip(parts, tensors, strict=True)]


def _warm_start(factor: Tensor, mean: Tensor) -> None:
    """A step without a gradient must not erase it."""
    factor.copy_(torch.where(mean.any(0), mean, factor))
