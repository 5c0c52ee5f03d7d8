"""The user's optimizer in one step: its closure, its loss scale, and its gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gsbp_ray.compression.replica.gradients import average_gradients
from gsbp_ray.compression.sync.base import Average


class LocalStep:
    """A GradScaler hands over `scale` and `found_inf`; `scale` is None once unscaled."""

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        parameters: Sequence[Tensor],
        closure: Callable[[], Any] | None,
        scale: Tensor | None,
        found_inf: Tensor | None,
    ) -> None:
        self._optimizer: Any = optimizer
        self._parameters, self._closure = parameters, closure
        self._scale, self._found_inf = scale, found_inf
        self.loss: Any = None

    def evaluate_closure(self) -> None:
        """Ahead of the optimizer, where the gradients are needed first."""
        closure, self._closure = self._closure, None
        if closure:
            with torch.enable_grad():
                self.loss = closure()

    def average_gradients(self, average: Average, widens: bool) -> bool:
        scale, scaled = self._scale, self._found_inf is not None
        self._scale = self._found_inf = None

        def unscaled(gradients: Sequence[Tensor], used: Sequence[bool]) -> Sequence[bool]:
            if scale is not None:
                torch._foreach_div_(list(gradients), scale)
            return average(gradients, used, scaled)

        return average_gradients(self._parameters, unscaled, widens or scaled)

    def adjust_gradients(self, adjust: Callable[[], None]) -> None:
        closure = self._closure

        def adjusted() -> Any:
            loss = closure() if closure else None
            with torch.no_grad():
                self.unscale()
                adjust()
            return loss

        if closure:
            self._closure = adjusted
        else:
            adjusted()

    def apply(self) -> None:
        optimizer, scale, found_inf = self._optimizer, self._scale, self._found_inf
        if found_inf is not None and getattr(optimizer, "_step_supports_amp_scaling", False):
            # A fused optimizer unscales and skips on the device, so the host need not wait.
            optimizer.grad_scale, optimizer.found_inf = scale, found_inf
            try:
                optimizer.step()
            finally:
                del optimizer.grad_scale, optimizer.found_inf
            return
        if found_inf:
            return
        self.unscale()
        loss = optimizer.step(self._closure) if self._closure else optimizer.step()
        if self.loss is None:
            self.loss = loss

    def unscale(self, others: Sequence[Tensor] = ()) -> None:
        """Take the loss scale off the gradients, and those of `others`."""
        scale, self._scale = self._scale, None
        if scale is not None:
            for parameter in *self._parameters, *others:
                if parameter.grad is not None:
                    parameter.grad.div_(scale)
