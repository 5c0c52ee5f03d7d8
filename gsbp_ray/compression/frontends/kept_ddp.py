"""A script may keep its DDP wrapper. That then stops averaging, since the optimizer exchanges."""

from functools import cache
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, ref

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

# As inside `no_sync()`. A static graph would average its first step regardless.
_FLAGS = "require_backward_grad_sync", "require_forward_param_sync", "static_graph"
_exchanging: WeakSet[Optimizer] = WeakSet()
_replaced_by: WeakKeyDictionary[nn.Module, ref[Optimizer]] = WeakKeyDictionary()
_needed: WeakSet[nn.Module] = WeakSet()


def unwrap(model: nn.Module) -> nn.Module:
    wrapper = getattr(model, "_orig_mod", model)  # torch.compile wraps the model
    return wrapper.module if isinstance(wrapper, DistributedDataParallel) else model


def stop_averaging_for(optimizer: Optimizer) -> None:
    """While it lives, no wrapper of its parameters averages, whenever that was made."""
    _install()
    _exchanging.add(optimizer)


def keep_averaging(wrapper: DistributedDataParallel) -> None:
    """For one that has a hook of ours."""
    _needed.add(wrapper)


def is_averaging_needed(wrapper: nn.Module) -> bool:
    return wrapper in _needed


@torch.compiler.disable
def _is_replaced(wrapper: DistributedDataParallel) -> bool:
    if wrapper in _needed or "module" not in wrapper._modules:
        return False
    if (known := _replaced_by.get(wrapper)) and known():
        return True
    wrapped = set(wrapper.parameters())
    for optimizer in _exchanging:
        if any(p in wrapped for group in optimizer.param_groups for p in group["params"]):
            _replaced_by[wrapper] = ref(optimizer)
            return True
    return False


@cache
def _install() -> None:
    # On the class, since scripts set these flags themselves and check a wrapper's exact type.
    def overruled(name: str) -> property:
        def get(wrapper: DistributedDataParallel) -> bool:
            return vars(wrapper)[name] and not _is_replaced(wrapper)

        def keep(wrapper: DistributedDataParallel, value: Any) -> None:
            vars(wrapper)[name] = value

        return property(get, keep)

    for name in _FLAGS:
        setattr(DistributedDataParallel, name, overruled(name))
