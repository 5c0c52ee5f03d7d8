"""Finds what changes the meaning of a gradient, where the script did not declare it.

Neither a DDP wrapper nor a GradScaler leaves a mark on the model, so both searches walk the heap,
once. The first is only a guard. The second keeps scripts working that give the hook no `scaler`.
"""

import gc
import warnings
from collections.abc import Callable, Iterable
from typing import TypeVar

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gsbp_ray.errors import SetupError

T = TypeVar("T")


def refuse_ddp(parameters: Iterable[nn.Parameter]) -> None:
    ours = set(parameters)

    def holds_ours(wrapper: DistributedDataParallel) -> bool:
        return hasattr(wrapper, "reducer") and not ours.isdisjoint(wrapper.parameters())

    if _find_live(DistributedDataParallel, holds_ours):
        raise SetupError(
            "the model is wrapped in DistributedDataParallel, which would send dense gradients "
            "as well. Drop the wrapper, or keep it and use gsbp_ray.register_ddp_hook instead."
        )


def find_scaler() -> torch.amp.GradScaler:
    """The one that is in use, or else one that is disabled."""
    found = _find_live(torch.amp.GradScaler, lambda s: getattr(s, "_scale", None) is not None)
    advice = "pass this model's as register_ddp_hook(..., scaler=scaler)"
    if len(found) > 1:
        raise SetupError(f"{len(found)} GradScalers are in use: {advice}")
    if not found:
        return torch.amp.GradScaler("cpu", enabled=False)
    warnings.warn(
        f"a GradScaler is in use, and is taken to be this model's: {advice}", stacklevel=1
    )
    return found[0]


def _find_live(kind: type[T], matches: Callable[[T], bool]) -> list[T]:
    def search() -> list[T]:
        return [o for o in gc.get_objects() if issubclass(type(o), kind) and matches(o)]

    if not search():
        return []
    gc.collect()  # one that was dropped long ago must not count
    return search()
