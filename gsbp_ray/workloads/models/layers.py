"""A model's repeated layers, by which it is recomputed, sharded and moved to its device."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gsbp_ray.errors import SetupError


def repeated_layers(model: nn.Module) -> Iterator[nn.Module]:
    """The outermost members of its lists that consist of layers with weights themselves."""
    is_list = isinstance(model, nn.ModuleList | nn.Sequential)
    for child in model.children():
        has_parts = any(next(part.parameters(), None) is not None for part in child.children())
        if is_list and has_parts and not isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield child
        else:
            yield from repeated_layers(child)


def recompute_activations(model: nn.Module, name: str) -> None:
    """Each layer keeps only its inputs, and runs again in the backward pass."""
    if not (layers := list(repeated_layers(model))):
        raise SetupError(f"training.gradient_checkpointing: {name} has no list of layers")
    for layer in layers:
        layer.forward = partial(_recomputed, layer.forward)


def move(module: nn.Module, device: torch.device, widens: bool) -> None:
    """With `widens`, weights become fp32 there, one at a time."""
    module.to(device)
    for parameter in module.parameters() if widens else ():
        if parameter.dtype in (torch.bfloat16, torch.float16):
            parameter.data = parameter.data.float()


def _recomputed(forward: Any, *arguments: Any, **keywords: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **keywords)
    return checkpoint(partial(forward, **keywords), *arguments, use_reentrant=False)
