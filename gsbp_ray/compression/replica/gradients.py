"""The parameters' gradients as methods see them: flat, dense and fp32."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from gsbp_ray.compression.replica.parameters import flat_view, narrowed
from gsbp_ray.compression.replica.sharding import is_sharded, local_part


def average_gradients(
    parameters: Sequence[Tensor],
    average: Callable[[Sequence[Tensor], Sequence[bool]], Sequence[bool]],
    widens: bool = True,
) -> bool:
    """Pass the gradients through `average`, and return whether any parameter has one.

    `average` takes them with which of them this rank used, changes them in place, and says which
    any rank used. Unless it `widens` them to fp32, they keep their parameters' types.
    """
    gradients = [dense_gradient(p, torch.float32 if widens else p.dtype) for p in parameters]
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


def start_gradient(parameter: Tensor) -> None:
    if parameter.grad is None and parameter.requires_grad:
        parameter.grad = torch.zeros_like(parameter)


def dense_gradient(parameter: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    """The gradient itself where it is laid out like its parameter, and else a copy that is."""
    if (whole := parameter.grad) is None:
        return torch.zeros_like(local_part(parameter), dtype=dtype)
    parameter, gradient = local_part(parameter), local_part(whole)
    alike = not gradient.is_sparse and gradient.stride() == parameter.stride()
    if alike and gradient.dtype == dtype:
        return gradient
    return torch.empty_like(parameter, dtype=dtype).copy_(gradient.to_dense())
