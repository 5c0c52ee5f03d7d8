"""Deep Gradient Compression (Lin et al., 2018).

Top-k, with momentum applied before the selection, cleared where values were sent, and a warm-up
in which the share that is sent falls exponentially from 25%.
"""

import warnings
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from gsbp_ray.compression.baselines.topk import TopK
from gsbp_ray.compression.gsbp.update_rule import overridden
from gsbp_ray.compression.method import Setup
from gsbp_ray.errors import SetupError
from gsbp_ray.spec.methods import DgcOptions

FIRST_DENSITY = 0.25


class Dgc(TopK):
    def __init__(self, setup: Setup, options: DgcOptions) -> None:
        super().__init__(setup)
        self.options = options
        self.state["velocity"] = setup.zeros()
        # Without a momentum of its own, it takes over the optimizer's.
        if options.momentum is None:
            if not isinstance(setup.optimizer, torch.optim.SGD):
                raise SetupError(
                    "dgc applies momentum itself, and can take it over only from an SGD inside "
                    "CompressedOptimizer. Pass the option momentum, and give the optimizer none."
                )
            if len({(group["momentum"], group["nesterov"]) for group in self._taken_over()}) > 1:
                raise SetupError("dgc needs the same momentum in every parameter group")
        if options.warmup_steps:
            counts = map(self._count_at, range(options.warmup_steps))
            extra = sum(map(self.bytes_at, counts)) / self.bytes_at(self.count)
            warnings.warn(
                f"dgc's warm-up sends as much as {extra:,.0f} later steps, which lowers the ratio",
                stacklevel=5,
            )

    def average(self, gradient: Tensor) -> Tensor:
        momentum, nesterov = self._momentum()
        if self.options.clip_norm is not None:
            limit = self.options.clip_norm / self.channel.world_size**0.5
            gradient *= (limit / gradient.norm()).clamp(max=1)
        velocity = self.state["velocity"].mul_(momentum).add_(gradient)
        self.state["residual"] += gradient.add_(velocity, alpha=momentum) if nesterov else velocity
        mean, chosen = self.send_largest(self._count_at(self.steps), out=gradient)
        velocity.index_fill_(0, chosen, 0)
        return mean

    def around_optimizer_step(self) -> AbstractContextManager[None]:
        """The optimizer steps without momentum, and decays as fast as it would have with it."""
        groups = self._taken_over()
        decays = (group["weight_decay"] / (1 - group["momentum"]) for group in groups)
        return overridden(
            groups, [{"momentum": 0, "nesterov": False, "weight_decay": d} for d in decays]
        )

    def _taken_over(self) -> list[dict]:
        optimizer = self.setup.optimizer
        return optimizer.param_groups if optimizer and self.options.momentum is None else []

    def _momentum(self) -> tuple[float, bool]:
        if groups := self._taken_over():
            return groups[0]["momentum"], groups[0]["nesterov"]
        return self.options.momentum or 0.0, False

    def _count_at(self, step: int) -> int:
        first = FIRST_DENSITY * self.setup.size
        if step >= self.options.warmup_steps or first <= self.count:
            return self.count
        return round(first * (self.count / first) ** (step / self.options.warmup_steps))
