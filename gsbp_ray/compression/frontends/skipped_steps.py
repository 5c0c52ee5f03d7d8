"""Notices a step that one rank has skipped for its gradient, while its peers wait for it.

Under DDP all ranks see one gradient, and so skip together. Here the rank takes an idle step, as
soon as it comes to a place in the script that otherwise follows the step.
"""

import sys
from collections.abc import Callable, Sequence
from functools import cache, wraps
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary, WeakMethod, ref

import torch
from torch import Tensor, nn
from torch.nn.utils import clip_grad
from torch.optim import Optimizer

from gsbp_ray.compression.replica.sharding import local_part
from gsbp_ray.transport import script_calls

_FRAMES, _LEAST_VISITS, _MOST_PLACES = 16, 2, 1000
# In the order of their making, in which the other ranks take their steps too.
_watches: WeakKeyDictionary["SkippedSteps", None] = WeakKeyDictionary()


class SkippedSteps:
    """The places are the script's calls of `zero_grad`, and its collective calls."""

    def __init__(self, tensors: Sequence[Tensor], take_idle_step: Callable[[], None]) -> None:
        self.watch(tensors)
        self._take_idle_step = WeakMethod(take_idle_step)
        self.is_paused = True  # until the first step, and in each
        self._is_scaled = False
        # How often each was reached with no new gradient. None if that is not its habit.
        self._visits: dict[int, int | None] = {}
        _install()
        _watches[self] = None
        script_calls.listen(self.reach_place)

    def watch(self, tensors: Sequence[Tensor]) -> None:
        # Whatever overflows in a backward pass reaches the first layer.
        self._watched = tensors[0], tensors[-1]
        self.settle()

    def end_step(self, is_scaled: bool) -> None:
        self.is_paused, self._is_scaled = False, is_scaled
        self.settle()

    def reach_place(self, *_: Any) -> None:
        if self.is_paused:
            return
        visits = self._visits.get(place := _place_in_script(), 0)
        if visits is None or len(self._visits) > _MOST_PLACES:
            return
        if not (gradients := self._new_gradients()):
            self._visits[place] = visits + 1
        elif visits < _LEAST_VISITS:
            self._visits[place] = None
        elif self._is_judged(gradients) and (take_idle_step := self._take_idle_step()):
            take_idle_step()

    def reach_end(self) -> None:
        """A script comes there only once, so it has no habit to go by."""
        gradients = [] if self.is_paused else self._new_gradients()
        if gradients and self._is_judged(gradients) and (take_idle_step := self._take_idle_step()):
            take_idle_step()

    def before_zeroing(self) -> None:
        self.reach_place()
        self._unzeroed = self._versions()

    def after_zeroing(self) -> None:
        if self._versions() != self._unzeroed:
            self.settle()

    def note_norm(self, gradients: Sequence[Tensor]) -> None:
        own = {id(tensor.grad) for tensor in self._watched}
        self._has_norm |= not own.isdisjoint(map(id, gradients))

    def _is_judged(self, gradients: Sequence[Tensor]) -> bool:
        """Scripts also drop gradients that were never meant for a step, as a GAN's does."""
        if self._has_norm or self._is_scaled:  # a loss scale's overflow still comes to `step`
            return self._has_norm
        values = (local_part(each._values() if each.is_sparse else each) for each in gradients)
        return not all(each.isfinite().all() for each in values)

    def settle(self) -> None:
        """The gradients as they are now need no step."""
        self._known = [None if t.grad is None else ref(t.grad) for t in self._watched]
        self._known_versions, self._has_norm = self._versions(), False

    def _versions(self) -> list[int | None]:
        return [None if t.grad is None else t.grad._version for t in self._watched]

    def _new_gradients(self) -> list[Tensor]:
        states = zip(self._watched, self._known, self._known_versions, strict=True)
        return [
            gradient
            for tensor, known, version in states
            if (gradient := tensor.grad) is not None
            and (not known or known() is not gradient or gradient._version != version)
        ]


def _place_in_script() -> int:
    frame: FrameType | None = sys._getframe(2)
    lines: list[int] = []
    while frame and len(lines) < 2 * _FRAMES:
        lines += id(frame.f_code), frame.f_lasti
        frame = frame.f_back
    return hash(tuple(lines))


@cache
def _install() -> None:
    for kind in Optimizer, nn.Module:
        kind.zero_grad = _watched_zeroing(kind.zero_grad)  # type: ignore[method-assign]
    total_norm = clip_grad._get_total_norm

    @wraps(total_norm)
    def noted(gradients: Any, *arguments: Any, **keywords: Any) -> Tensor:
        if not torch.compiler.is_compiling() and isinstance(gradients, list):
            for watch in _watches:
                watch.note_norm(gradients)
        return total_norm(gradients, *arguments, **keywords)

    clip_grad._get_total_norm = noted  # type: ignore[assignment]


def _watched_zeroing(plain: Callable[..., None]) -> Callable[..., None]:
    @wraps(plain)
    def zero_grad(owner: Any, *arguments: Any, **keywords: Any) -> None:
        if torch.compiler.is_compiling():
            return plain(owner, *arguments, **keywords)
        for watch in _watches:
            watch.before_zeroing()
        plain(owner, *arguments, **keywords)
        for watch in _watches:
            watch.after_zeroing()
        return None

    return zero_grad
