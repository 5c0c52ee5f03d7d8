"""Runs a gradient method safely: the ranks first agree on who overflowed and what was used."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gsbp_ray.compression.checks.status import FlagExchange
from gsbp_ray.compression.method import GradientMethod
from gsbp_ray.transport.channel import Channel


class GradientExchange:
    def __init__(self, method: GradientMethod) -> None:
        self.method = method
        # What arrived for a parameter in a step where no rank used it. It has left the
        # residuals, so it waits here for the parameter's next use.
        self.held: dict[int, Tensor] = {}
        self._flags = FlagExchange(method.channel)

    def average(
        self,
        gradients: Sequence[Tensor],
        used: Sequence[bool],
        scaled: bool,
        instead: Callable[[Sequence[Tensor]], None] | None = None,
    ) -> Sequence[bool]:
        """Average flat fp32 gradients in place, and say which parameters any rank used.

        Where a loss scale is in use (`scaled`) and any rank overflowed, all ranks get inf
        gradients and no parameter counts as used. The method does not see that step.
        `instead` takes the method's place in this step.
        """
        overflowed = ~torch.nn.utils.get_total_norm(gradients).isfinite()
        skipped, used = self._flags.exchange(overflowed, used, scaled, self.method.steps)
        if skipped:
            for gradient in gradients:
                gradient.fill_(torch.inf)
            return [False] * len(used)
        (instead or self.method.average_in_place)(gradients)
        self.method.steps += 1
        for index, gradient in enumerate(gradients):
            if index in self.held:
                gradient += self.held.pop(index)
            if not used[index]:
                self.held[index] = gradient.clone()
                gradient.zero_()
        return used

    def announce_stop(self, channel: Channel) -> None:
        """Answer the next exchange as a rank that has stopped, counting on `channel`."""
        self._flags.flush()
        FlagExchange(channel).announce_stop(len(self.method.setup.shapes), self.method.steps)
