"""An exponential moving average of the global weights.

Each worker averages its own weights. The mean of those averages is the average of their mean.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import compress

import torch
from torch import Tensor, nn

from gsbp_ray.compression.replica.equalizing import average_tensors, differing
from gsbp_ray.compression.replica.parameters import flat_view
from gsbp_ray.transport.channel import Channel


class WeightAverage:
    """Buffers are left out: batch-norm statistics are estimated afresh for each evaluation."""

    def __init__(self, model: nn.Module, decay: float) -> None:
        self._parameters: list[Tensor] = [p for p in model.parameters() if p.requires_grad]
        self._decay, self.tensors = decay, [p.detach().clone() for p in self._parameters]

    @torch.no_grad()
    def update(self, step: int) -> None:
        # Short at first, or a brief run would be scored on its random start.
        decay = min(self._decay, (1 + step) / (10 + step))
        torch._foreach_lerp_(self.tensors, self._parameters, 1 - decay)

    @torch.no_grad()
    def load(self, tensors: list[Tensor]) -> None:
        for own, saved in zip(self.tensors, tensors, strict=True):
            own.copy_(saved)

    @contextmanager
    def in_the_model(self, world: Channel) -> Iterator[None]:
        """All workers enter."""
        before = [parameter.detach().clone() for parameter in self._parameters]
        self._show(self.tensors)
        try:
            views = [flat_view(parameter) for parameter in self._parameters]
            average_tensors(world, list(compress(views, differing(world, views))))
            yield
        finally:
            self._show(before)

    @torch.no_grad()
    def _show(self, tensors: list[Tensor]) -> None:
        torch._foreach_copy_(self._parameters, tensors)
