"""The user's optimizer in one step: its closure, its loss scale, and its gradients."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gsbp_ray.compression.parameters import flat_view, narrowed
from gsbp_ray.compression.sharding import is_sharded, local_part
from gsbp_ray.compression.synchronizers.base import Average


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

    def average_gradients(self, average: Average) -> bool:
        parameters, scaled = self._parameters, self._found_inf is not None
        gradients = [_dense_fp32_gradient(parameter) for parameter in parameters]
        if self._scale is not None:
            torch._foreach_div_(gradients, self._scale)
        self._scale = self._found_inf = None
        used = [parameter.grad is not None for parameter in parameters]
        used_anywhere = average([flat_view(gradient) for gradient in gradients], used, scaled)
        for parameter, gradient, is_used in zip(parameters, gradients, used_anywhere, strict=True):
            if not is_used or (
                parameter.grad is not None and gradient is local_part(parameter.grad)
            ):
                continue
            if is_sharded(parameter):
                parameter.grad = torch.empty_like(parameter)
                local_part(parameter.grad).copy_(narrowed(gradient, parameter.dtype))
            else:
                parameter.grad = narrowed(gradient, parameter.dtype)
        return any(used_anywhere)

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
        if scale is not None:
            for parameter in self._parameters:
                if parameter.grad is not None:
                    parameter.grad.div_(scale)
        loss = optimizer.step(self._closure) if self._closure else optimizer.step()
        if self.loss is None:
            self.loss = loss


def _dense_fp32_gradient(parameter: Tensor) -> Tensor:
    """The gradient itself where it is laid out like its parameter, and else a copy that is."""
    if (whole := parameter.grad) is None:
        return torch.zeros_like(local_part(parameter), dtype=torch.float32)
    parameter, gradient = local_part(parameter), local_part(whole)
    alike = not gradient.is_sparse and gradient.stride() == parameter.stride()
    if alike and gradient.dtype == torch.float32:
        return gradient
    return torch.empty_like(parameter, dtype=torch.float32).copy_(gradient.to_dense())
