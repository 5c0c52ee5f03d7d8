"""Gives all ranks one model from `model.eval()` to `model.train()`, with no exchange of weights.

A script that scores the model on each rank then comes to the same decisions everywhere.
"""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any
from weakref import WeakMethod

import torch
from torch import Tensor, nn

from gsbp_ray.compression.method import WeightMethod
from gsbp_ray.compression.replica.buffers import running_statistics
from gsbp_ray.compression.replica.checksums import weight_checksums
from gsbp_ray.compression.replica.rank_local import is_rank_local
from gsbp_ray.compression.replica.replica import Replica
from gsbp_ray.compression.replica.sharding import reshard
from gsbp_ray.transport.channel import Channel

# A script that takes so many steps running without `train()` trains in that mode.
_MOST_STEPS_IN_IT = 2
_listeners: dict[int, list[WeakMethod[Callable[[], None]]]] = {}  # by a module's id


class EvaluationMode:
    """The model shows the shared weights, and the batch-norm statistics of one rank."""

    def __init__(
        self, model: nn.Module, replica: Replica, method: WeightMethod, world: Channel
    ) -> None:
        self._model, self._replica, self._method, self._world = model, replica, method, world
        # The adapters put a script's several models into a list.
        self._parts = list(model) if isinstance(model, nn.ModuleList) else [model]
        self._steps_in_it = 0
        self.own_statistics: dict[Tensor, Tensor] = {}
        self._shown: list[Tensor] = []
        _install()
        for part in self._parts:
            living = [each for each in _listeners.get(id(part), ()) if each()]
            _listeners[id(part)] = [*living, WeakMethod(self._follow_mode)]

    def begin_step(self) -> None:
        if self._steps_in_it < _MOST_STEPS_IN_IT:
            self._steps_in_it = (self._steps_in_it + 1) * self._replica.shows_shared
        self.leave()

    def leave(self) -> None:
        if self._replica.shows_shared:
            self._replica.take_back()
            reshard(self._model)
        for (statistic, own), shown in zip(self.own_statistics.items(), self._shown, strict=True):
            statistic.data.copy_(own.where((statistic == shown).all(), statistic))
        self.own_statistics, self._shown = {}, []

    def _follow_mode(self) -> None:
        if any(part.training for part in self._parts):
            self.leave()
        elif self._steps_in_it < _MOST_STEPS_IN_IT and self._replica.can_show_shared:
            reshard(self._model)
            self._replica.show_shared()
            self._show_statistics()

    def _show_statistics(self) -> None:
        statistics = [t for t in running_statistics(self._model) if not is_rank_local(t)]
        if not statistics or self.own_statistics:
            return
        flat = torch.cat([tensor.float().flatten() for tensor in statistics]).cpu()
        # The shared weights tell this moment of this run from all others.
        topic = (
            f"statistics/{self._method.steps}/{int(weight_checksums(self._method.shared).sum())}"
        )
        agreed = bytearray(self._world.agree_on(topic, flat.numpy().tobytes()))
        parts = torch.frombuffer(agreed, dtype=torch.float32).split([t.numel() for t in statistics])
        for statistic, part in zip(statistics, parts, strict=True):
            self.own_statistics[statistic] = statistic.clone()
            self._shown.append(statistic.data.copy_(part.view_as(statistic)).clone())


@cache
def _install() -> None:
    # On the class, so that a model can still be pickled and copied.
    plain = nn.Module.train

    @wraps(plain)
    def train(module: nn.Module, mode: bool = True) -> Any:
        plain(module, mode)
        if not torch.compiler.is_compiling():
            for reference in _listeners.get(id(module), ()):
                if listener := reference():
                    listener()
        return module

    nn.Module.train = train  # type: ignore[assignment, method-assign]
