"""The parameters' gradients as methods see them: flat, dense and fp32."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gsbp_ray.compression.replica.parameters import flat_view, narrowed
from gsbp_ray.compression.replica.sharding import is_sharded, local_part


def average_gradients(
    parameters: Sequence[Tensor],
    average: Callable[[Sequence[Tensor], Sequence[bool]], Sequence[bool]],
) -> bool:
    """Pass the gradients through `average`, and return whether any parameter has one.

    `average` takes them with which of them this rank used, changes them in place, and says which
    any rank used.
    """
    gradients = [dense_fp32_gradient(parameter) for parameter in parameters]
    used = [parameter.grad is not None for parameter in parameters]
    used_anywhere = average([flat_view(gradient) for gradient in gradients], used)
    for parameter, gradient, is_used in zip(parameters, gradients, used_anywhere, strict=True):
        if not is_used or (parameter.grad is not None and gradient is local_part(parameter.grad)):
            continue
        if is_sharded(parameter):
            parameter.grad = torch.empty_like(parameter)
            local_part(parameter.grad).copy_(narrowed(gradient, parameter.dtype))
        else:
            parameter.grad = narrowed(gradient, parameter.dtype)
    return any(used_anywhere)


def ordered_gradient(parameter: Tensor) -> Tensor | None:
    """This rank's part, in the parameter's order in memory. None unless it is there and dense."""
    gradient = parameter.grad
    if gradient is None or gradient.is_sparse:
        return None
    if local_part(gradient).stride() != local_part(parameter).stride():
        gradient = parameter.grad = torch.empty_like(parameter).copy_(gradient)
    return local_part(gradient)


def start_gradient(parameter: Tensor) -> None:
    if parameter.grad is None and parameter.requires_grad:
        parameter.grad = torch.zeros_like(parameter)


def dense_fp32_gradient(parameter: Tensor) -> Tensor:
    """The gradient itself where it is laid out like its parameter, and else a copy that is."""
    if (whole := parameter.grad) is None:
        return torch.zeros_like(local_part(parameter), dtype=torch.float32)
    parameter, gradient = local_part(parameter), local_part(whole)
    alike = not gradient.is_sparse and gradient.stride() == parameter.stride()
    if alike and gradient.dtype == torch.float32:
        return gradient
    return torch.empty_like(parameter, dtype=torch.float32).copy_(gradient.to_dense())
