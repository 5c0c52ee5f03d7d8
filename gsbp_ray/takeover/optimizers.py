"""Puts an exchange behind the script's own optimizer, at its first step.

That object stays what it was, so its schedulers and its checkpoints do too.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from gsbp_ray.compression.frontends.framework import (
    FrameworkOptimizer,
    compress,
    joins_hub,
    options_of_takeover,
)
from gsbp_ray.compression.frontends.kept_ddp import stop_averaging_for, unwrap
from gsbp_ray.compression.frontends.script_checks import exchanged_parameters
from gsbp_ray.compression.replica.rank_local import keep_rank_local
from gsbp_ray.script.job import ScriptJob
from gsbp_ray.takeover import models, sites
from gsbp_ray.takeover.dense_run import DenseRun

_FROM_A_SCALER, _TAKES_A_SCALE = ("grad_scale", "found_inf"), "_step_supports_amp_scaling"
_ABSENT = object()


class _Takeover:
    """What is behind one optimizer. That holds it, so that the two are freed together."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self.compressed: FrameworkOptimizer | None = None
        self.dense: DenseRun | None = None
        self.is_retired = self.has_just_joined = False
        self.takes_a_scale: object = _ABSENT
        self._models_seen = -1

    def look(self) -> FrameworkOptimizer | None:
        """For a parallel model that it trains, unless nothing has changed since the last look."""
        count = len(models.wrappers) + len(models.sharded)
        if not (self.compressed or self.dense) and count != self._models_seen:
            self._models_seen = count
            self._begin()
        return self.compressed

    def _begin(self) -> None:
        tensors = _tensors_of(self.optimizer)
        wrappers = [each for each in models.wrappers if not tensors.isdisjoint(each.parameters())]
        for wrapper in wrappers:
            if watch := models.wrappers[wrapper].watch:
                watch.remove()
        ours = {p for each in _takeovers if each.compressed for p in _tensors_of(each.optimizer)}
        if not tensors.isdisjoint(exchanged_parameters() - ours):
            return  # the script, or a trainer's adapter, has compressed it
        if not ScriptJob.current().compresses:
            self.dense = DenseRun(wrappers[0], tensors) if wrappers else None
            return
        group = wrappers[0].process_group if wrappers else None
        is_sharded = any(not tensors.isdisjoint(each.parameters()) for each in models.sharded)
        is_site = joins_hub({}) and all(isinstance(each, nn.Parameter) for each in tensors)
        if not (is_site or is_sharded or (group and group.size() > 1)):
            return
        found = [*map(unwrap, wrappers or models.outermost_holders(tensors))]
        found = found or [nn.ParameterList(self.optimizer.param_groups[0]["params"])]
        model = found[0] if len(found) == 1 else nn.ModuleList(found)
        if not is_site:
            keep_rank_local(tensors.difference(model.parameters()))  # as DDP leaves them
        self._retire_others(tensors)
        self.compressed = compress(self.optimizer, model, options_of_takeover(), group)
        self.compressed.follow_evaluation_mode()
        for wrapper in wrappers:
            self.compressed.count_other_bytes(models.wrappers[wrapper].start_bytes)
            models.wrappers[wrapper].start_bytes = 0
        if is_site:
            sites.take_own_samples(self.compressed.site)
            self.has_just_joined = True

    def _retire_others(self, tensors: set[Tensor]) -> None:
        """A new optimizer mostly begins a new phase. One that steps again gets its own anew."""
        for other in _takeovers if not self.is_retired else ():
            overlaps = not tensors.isdisjoint(_tensors_of(other.optimizer))
            if other.compressed and overlaps and not other.compressed.hub and not other.is_retired:
                other.compressed.finish()
                other.compressed, other.is_retired, other._models_seen = None, True, -1

    def step(self, plain: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        if not (compressed := self.look()):
            result = plain(*arguments, **keywords)
            if self.dense:
                self.dense.note_step()
            return result
        sites.note_step()
        if self.has_just_joined:  # the gradients are of other weights, and of every site's batch
            self.has_just_joined = False
            self.optimizer.zero_grad()
            closure = keywords.get("closure", next(iter(arguments), None))
            with torch.enable_grad():
                return closure() if callable(closure) else None
        own = vars(self.optimizer)
        scaling = {name: own[name] for name in _FROM_A_SCALER if name in own}
        hidden = (
            dict.fromkeys(scaling, _ABSENT) | {_TAKES_A_SCALE: self.takes_a_scale}
            if scaling
            else {}
        )
        with _having(self.optimizer, hidden), _having(compressed, scaling):
            if len(arguments) + len(keywords.keys() - {"closure"}) <= len(arguments[:1]):
                return compressed.step(*arguments, **keywords)
            with compressed.around_own_step():
                return plain(*arguments, **keywords)


_takeovers: WeakKeyDictionary[_Takeover, None] = WeakKeyDictionary()  # in the order of their making
_with_our_step: WeakSet[Callable[..., Any]] = WeakSet()
_is_stepping = False


def make(plain: Callable[..., None], optimizer: Any, /, *arguments: Any, **given: Any) -> None:
    plain(*arguments, **given)
    if (kind := type(optimizer)).__module__.startswith("gsbp_ray."):
        return
    # On the class, since schedulers and Accelerate keep the `step` that they find.
    if kind.step not in _with_our_step:
        kind.step = _through_takeover(kind.step)
        _with_our_step.add(kind.step)
    vars(optimizer)["_gsbp_takeover"] = takeover = _Takeover(optimizer)
    _takeovers[takeover] = None
    if ScriptJob.current().compresses:
        stop_averaging_for(optimizer)
        if joins_hub({}):
            sites.watch_loaders()


def step_with_scale(
    plain: Callable[..., Any], _: Any, /, optimizer: Any, *arguments: Any, **keywords: Any
) -> Any:
    """A rank that has overflowed must come to its step too, or the others would wait for it."""
    takeover = vars(optimizer).get("_gsbp_takeover")
    if not (takeover and takeover.look()):
        return plain(optimizer, *arguments, **keywords)
    takeover.takes_a_scale = vars(optimizer).get(_TAKES_A_SCALE, _ABSENT)
    with _having(optimizer, {_TAKES_A_SCALE: True}):
        return plain(optimizer, *arguments, **keywords)


def make_join(
    plain: Callable[..., None], _: Any, /, joinables: Any, *more: Any, **given: Any
) -> None:
    """A rank that has run out of data goes on with the exchanges, in place of DDP's averages."""
    replaced: list[Any] = []
    for joinable in joinables:
        tensors = (
            set(joinable.parameters()) if isinstance(joinable, DistributedDataParallel) else ()
        )
        holders = [
            each for each in _takeovers if not _tensors_of(each.optimizer).isdisjoint(tensors)
        ]
        replaced += [each.compressed for each in holders if each.look()] or [joinable]
    plain(list(dict.fromkeys(replaced)), *more, **given)


def destroy_group(plain: Callable[..., None], _: None, /, group: Any = None) -> None:
    """What a delay has left in flight must arrive first. After an error, no peer may answer."""
    for takeover in _takeovers if group is None and not sys.exception() else ():
        if takeover.compressed:
            takeover.compressed.drain()
    plain(group)


def _through_takeover(plain: Callable[..., Any]) -> Callable[..., Any]:
    @torch.compiler.disable(recursive=False)
    def outermost(takeover: _Takeover, *arguments: Any, **keywords: Any) -> Any:
        global _is_stepping
        _is_stepping = True
        try:
            return takeover.step(partial(plain, takeover.optimizer), *arguments, **keywords)
        finally:
            _is_stepping = False

    @wraps(plain)
    def step(optimizer: Optimizer, *arguments: Any, **keywords: Any) -> Any:
        if _is_stepping or not (takeover := vars(optimizer).get("_gsbp_takeover")):
            return plain(optimizer, *arguments, **keywords)
        return outermost(takeover, *arguments, **keywords)

    return step


@contextmanager
def _having(owner: object, attributes: Mapping[str, object]) -> Iterator[None]:
    def put(values: Mapping[str, object]) -> None:
        for name, value in values.items():
            own.pop(name, None) if value is _ABSENT else own.update({name: value})

    own = vars(owner)
    before = {name: own.get(name, _ABSENT) for name in attributes}
    put(attributes)
    try:
        yield
    finally:
        put(before)


def _tensors_of(optimizer: Optimizer) -> set[Tensor]:
    return {tensor for group in optimizer.param_groups for tensor in group["params"]}
