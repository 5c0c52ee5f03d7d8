"""A script may keep its DDP wrapper. That then stops averaging, since the optimizer exchanges."""

from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

# A copy of the model takes the hook along, and its own wrapper is no business of ours.
_watched: WeakSet[nn.Module] = WeakSet()


def unwrap(model: nn.Module) -> nn.Module:
    wrapper = getattr(model, "_orig_mod", model)  # torch.compile wraps the model
    if not isinstance(wrapper, DistributedDataParallel):
        return model
    _stop_averaging(wrapper)
    return wrapper.module


def watch_for_wrapper(model: nn.Module) -> RemovableHandle | None:
    """For one that we were not shown, which the first forward pass goes through."""
    if isinstance(model, torch.jit.ScriptModule):  # it takes no hooks
        return None
    _watched.add(model)
    return model.register_forward_pre_hook(_before_forward)


def _before_forward(model: nn.Module, _: Any) -> None:
    wrapper = DistributedDataParallel._active_ddp_module
    if wrapper is not None:
        _stop_if_watched(model, wrapper)


@torch.compiler.disable
def _stop_if_watched(model: nn.Module, wrapper: DistributedDataParallel) -> None:
    if model in _watched:
        _stop_averaging(wrapper)


def _stop_averaging(wrapper: DistributedDataParallel) -> None:
    """As inside `no_sync()`, for good. A static graph would average its first step regardless."""
    wrapper.require_backward_grad_sync = wrapper.require_forward_param_sync = False
    wrapper.static_graph = False
