"""GSBP for DDP hooks, which see no weights: the residual is a sum of gradients."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gsbp_ray.compression.block_exchange import BlockExchange
from gsbp_ray.compression.budget import blocks_per_replica
from gsbp_ray.compression.method import GradientMethod, Setup
from gsbp_ray.compression.roll_call import RollCall
from gsbp_ray.compression.update_rule import UpdateRule
from gsbp_ray.spec.methods import GsbpOptions


class GsbpOnGradients(GradientMethod):
    def __init__(self, setup: Setup, options: GsbpOptions) -> None:
        super().__init__(setup)
        self.exchange, rule = BlockExchange(setup, options), UpdateRule()
        share = blocks_per_replica(setup, self.exchange.blocks.count, rule.bits, delay=0)
        self.exchange.configure(rule, share)
        self.state = {"residual": setup.zeros(), **self.exchange.state}
        self._residuals = self.state["residual"].split(setup.sizes)
        self._roll_call = RollCall(self.channel)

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
        torch._foreach_sub_(residuals, gradients)
