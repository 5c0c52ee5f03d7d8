"""GSBP for DDP hooks, which see no weights: the residual is a sum of gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gsbp_ray.compression.block_exchange import BlockExchange
from gsbp_ray.compression.budget import blocks_per_replica
from gsbp_ray.compression.kernels import wire
from gsbp_ray.compression.method import GradientMethod, HasProgress, Setup
from gsbp_ray.compression.roll_call import RollCall
from gsbp_ray.compression.update_rule import UpdateRule
from gsbp_ray.spec.methods import GsbpOptions


class GsbpOnGradients(GradientMethod, HasProgress):
    """The mean gradient r arrives late, so the optimizer gets it extrapolated by a step.

    That is 2 r(t) - r(t - 1). Its sum over a run is the same, but for the last r.
    """

    def __init__(self, setup: Setup, options: GsbpOptions) -> None:
        super().__init__(setup)
        self.exchange, rule = BlockExchange(setup, options), UpdateRule()
        share = blocks_per_replica(setup, self.exchange.blocks.count, rule.bits, delay=0)
        self.exchange.configure(rule, share)
        self._residual = setup.zeros()
        self._residuals = self._residual.split(setup.sizes)
        self._roll_call = RollCall(self.channel)
        # The last exchange. Before the first, these records decode to zeros.
        replicas, device = self.channel.world_size, setup.device
        shape = replicas, share, wire.record_size(rule.bits)
        self._last_drawn = torch.arange(replicas * share, device=device)
        self._last_mean = torch.zeros(shape, dtype=torch.uint8, device=device)
        self.load_progress({"extrapolates": options.restraint})

    def progress(self) -> dict[str, Any]:
        return {"extrapolates": self._extrapolates}

    def load_progress(self, progress: dict[str, Any]) -> None:
        self._extrapolates = progress["extrapolates"]
        self.state = {"residual": self._residual, **self.exchange.state}
        if self._extrapolates:
            self.state |= {"last_drawn": self._last_drawn, "last_mean": self._last_mean}

    def average(self, gradient: Tensor) -> Tensor:
        self.average_in_place(gradient.split(self.setup.sizes))
        return gradient

    def average_in_place(self, gradients: Sequence[Tensor]) -> None:
        # With global weights of zero, the local ones are the residual, and what the exchange
        # adds to the global ones is the gradient that all replicas agree on.
        gradients, residuals, exchange = list(gradients), self._residuals, self.exchange
        torch._foreach_add_(residuals, gradients)
        torch._foreach_zero_(gradients)
        if self.steps == 0:
            exchange.seed_energies(gradients, residuals, 1.0, self._roll_call)
            return
        message = exchange.encode(gradients, residuals, self.steps, rate=1.0)
        exchange.communicate(message, self._roll_call)
        exchange.land(message, gradients, residuals)
        if self._extrapolates:
            exchange.add_mean(message.drawn, message.reduced, 1.0, gradients, residuals)
            exchange.add_mean(self._last_drawn, self._last_mean, -1.0, gradients, residuals)
            self._last_drawn.copy_(message.drawn)
            self._last_mean.copy_(message.reduced)
        torch._foreach_sub_(residuals, gradients)
