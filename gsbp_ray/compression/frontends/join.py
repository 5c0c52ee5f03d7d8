"""Under torch's `Join`, a rank that has run out of data goes on with the exchanges."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.join import Join, JoinHook

from gsbp_ray.compression.gsbp.update_rule import at_rates, rates_of

if TYPE_CHECKING:
    from gsbp_ray.compression.frontends.optimizer import CompressedOptimizer


class Joining(JoinHook):
    """A joined rank takes steps that have no gradient of its own."""

    def __init__(
        self,
        optimizer: "CompressedOptimizer",
        averages_gradients: bool,
        step: Callable[[], object],
        end: Callable[[], None],
    ) -> None:
        self._optimizer, self._averages_gradients = optimizer, averages_gradients
        self._step, self._end = step, end
        self._is_announced = False

    def announce_step(self, overlaps: bool) -> None:
        """Before a step's first exchange, on a rank that still has data."""
        if not self._is_announced:
            self._is_announced = True
            Join.notify_join_context(self._optimizer)
            self._share_step([overlaps, *rates_of(self._optimizer)])

    def end_step(self) -> None:
        self._is_announced = False

    def main_hook(self) -> None:
        optimizer, groups = self._optimizer, self._optimizer.param_groups
        self._is_announced = True
        overlaps, *rates = self._share_step([0] * (1 + len(groups))).tolist()
        optimizer.zero_grad()
        if overlaps:
            with optimizer.overlap_backward():
                pass
        # It applies the others' gradient, so it needs their rates: its scheduler has stopped.
        with at_rates(optimizer, rates if self._averages_gradients else []):
            self._step()

    def post_hook(self, is_last_joiner: bool) -> None:
        self._end()

    def _share_step(self, values: list[float]) -> Tensor:
        optimizer = self._optimizer
        shared = torch.tensor(values, dtype=torch.float64, device=optimizer.join_device)
        if self._averages_gradients:
            dist.all_reduce(shared, dist.ReduceOp.MAX, optimizer.join_process_group)
        return shared
