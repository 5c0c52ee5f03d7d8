"""Notices weights that the script changed between two steps, which outer momentum amplifies."""

import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from gsbp_ray.compression.checks.deferred_check import DeferredCheck

_SAMPLE = 4  # values of each tensor
# Counted outside the hook, so that a model with it can still be pickled and copied.
_loads: WeakKeyDictionary[nn.Module, int] = WeakKeyDictionary()


def warn_of_edit(gain: float) -> None:
    if gain > 1:
        warnings.warn(
            f"the weights were changed between steps, and the method carries such a change "
            f"{gain:.2f} times as far. Make a new CompressedOptimizer after the change. With gsbp "
            "you may instead pass restraint=False; and under its shared momentum, weights that "
            "all ranks load with the model's load_state_dict() are taken as they are.",
            stacklevel=1,
        )


class EditWatch:
    """A load is declared, by `load_state_dict`. Any other change shows in a sample of values."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        if model not in _loads and not isinstance(model, torch.jit.ScriptModule):
            _loads[model] = 0
            model.register_load_state_dict_post_hook(_count_load)
        self.loaded = False
        self._sampled: Sequence[Tensor] = []
        self._parts: list[Tensor] = []
        self._sample: Tensor | None = None
        self._comparison = DeferredCheck()

    @property
    def loaded(self) -> bool:
        """Whether the model has loaded a state since this was last set to False."""
        return _loads.get(self._model, 0) != self._known_loads

    @loaded.setter
    def loaded(self, loaded: bool) -> None:
        self._known_loads = _loads.get(self._model, 0) - loaded

    def remember(self, weights: Sequence[Tensor]) -> None:
        """These weights are our own doing."""
        self._sample = self._take_sample(weights)

    def warn_if_changed(self, weights: Sequence[Tensor], gain: float) -> None:
        if self._sample is not None:
            changed = (self._take_sample(weights) != self._sample).any()
            self._comparison.submit(changed, partial(_warn_if, gain))

    def _take_sample(self, weights: Sequence[Tensor]) -> Tensor:
        if weights is not self._sampled:
            self._sampled = weights
            self._parts = [tensor[:_SAMPLE].view(torch.uint8) for tensor in weights]
        return torch.cat(self._parts)


def _count_load(model: nn.Module, _: Any) -> None:
    if model in _loads:
        _loads[model] += 1


def _warn_if(gain: float, changed: bool) -> None:
    if changed:
        warn_of_edit(gain)
