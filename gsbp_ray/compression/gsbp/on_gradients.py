"""GSBP for DDP hooks, which see no weights: the residual is a sum of gradients."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from gsbp_ray.collective.links import Links
from gsbp_ray.collective.transport import RoundLimits
from gsbp_ray.compression.checks.deferred_check import DeferredCheck
from gsbp_ray.compression.checks.status import HEADER_BYTES, Status, check_headers, headers_of
from gsbp_ray.compression.gsbp.codec import Codec
from gsbp_ray.compression.gsbp.kernels import wire
from gsbp_ray.compression.gsbp.update_rule import UpdateRule
from gsbp_ray.compression.method import GradientMethod, Setup
from gsbp_ray.compression.round import Round
from gsbp_ray.compression.timing import Timings
from gsbp_ray.spec.decisions import RoundPlan
from gsbp_ray.spec.methods import GsbpOptions


class GsbpOnGradients(GradientMethod):
    """The mean gradient r arrives late, so the optimizer gets it extrapolated by a step.

    That is 2 r(t) - r(t - 1). Its sum over a run is the same, but for the last r.
    """

    def __init__(self, setup: Setup, options: GsbpOptions, links: Links) -> None:
        super().__init__(setup)
        rule, plan, device = UpdateRule(), RoundPlan(setup.ratio), setup.device
        self.codec = codec = Codec(setup, options, rule, Timings(device))
        codec.configure(plan)
        self._opening, self._layout = (codec.layout(plan, step, 1) for step in (1, 2))
        longest = HEADER_BYTES + max(self._opening.row_bytes, self._layout.row_bytes)
        self._link = links.open_round_link(RoundLimits(longest, 1, self._layout.rows > 1))
        self._verdict, self._extrapolates = DeferredCheck(), options.restraint
        self.state = {"residual": setup.zeros(), **codec.state}
        self._residuals = self.state["residual"].split(setup.sizes)
        if self._extrapolates:
            # The last round. Before the first, these records decode to zeros.
            blocks = codec.blocks_in(plan, 1)
            terms = (1, setup.replicas) if self._layout.rows > 1 else (2, 1)
            shape = *terms, blocks // terms[1], wire.record_size(rule.bits)
            self.state["last_drawn"] = torch.arange(blocks, device=device)
            self.state["last_mean"] = torch.zeros(shape, dtype=torch.uint8, device=device)

    def average(self, gradient: Tensor) -> Tensor:
        self.average_in_place(gradient.split(self.setup.sizes))
        return gradient

    def average_in_place(self, gradients: Sequence[Tensor]) -> None:
        # With global weights of zero, the local ones are the residual, and what the round adds to
        # the global ones is the gradient that all replicas agree on.
        gradients, residuals, codec = list(gradients), self._residuals, self.codec
        torch._foreach_add_(residuals, gradients)
        torch._foreach_zero_(gradients)
        layout = self._layout if self.steps else self._opening
        round_ = Round.blank(layout, self.setup.device, self.steps + 1)
        codec.encode(round_, gradients, residuals, 1.0, Status.STEPPING)
        round_.start(self._link, self.channel, codec.reduce)
        with self.channel.waiting.running():
            headers = headers_of(round_.wait().received)
        self._verdict.submit(headers, partial(check_headers, self.steps))
        codec.apply(round_, gradients, residuals)
        if not self.steps:
            return
        if self._extrapolates:
            drawn, terms = round_.notes["drawn"], codec.terms_of_mean(round_)
            last_drawn, last_terms = self.state["last_drawn"], self.state["last_mean"]
            codec.add_mean(drawn, terms, 1.0, gradients, residuals)
            codec.add_mean(last_drawn, last_terms, -1.0, gradients, residuals)
            last_drawn.copy_(drawn)
            last_terms.copy_(terms)
        torch._foreach_sub_(residuals, gradients)
