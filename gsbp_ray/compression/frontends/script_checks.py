"""Notices scripts whose ranks would drift apart, or lose a state, without any error."""

import functools
import warnings
from typing import Any
from weakref import WeakSet

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from gsbp_ray.compression.checks.agreement import digest
from gsbp_ray.compression.replica.parameters import is_to_be_exchanged
from gsbp_ray.compression.replica.sharding import local_part, reshard
from gsbp_ray.compression.sync.base import Synchronizer

_NAMES_SHOWN = 5
_exchanging: WeakSet[Synchronizer] = WeakSet()
_fresh_hooks: WeakSet[Synchronizer] = WeakSet()


def note_exchange(synchronizer: Synchronizer) -> None:
    _exchanging.add(synchronizer)


def exchanged_parameters() -> set[Tensor]:
    """By any optimizer or hook of ours."""
    return {p for synchronizer in _exchanging for p in synchronizer.parameters.all}


class UnexchangedWatch:
    """Warns if something trains parameters that no optimizer of ours holds."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._digests = model, dict[str, str]()

    def look(self, steps: int) -> None:
        """Ever more seldom, since it reads those parameters."""
        if steps & (steps - 1):
            return
        exchanged = exchanged_parameters()
        reshard(self._model)
        earlier, self._digests = (
            self._digests,
            {
                name: digest([local_part(parameter)])
                for name, parameter in self._model.named_parameters()
                if is_to_be_exchanged(parameter) and parameter not in exchanged
            },
        )
        if names := [name for name, now in self._digests.items() if earlier.get(name, now) != now]:
            more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
            warnings.warn(
                f"nothing keeps these trained parameters in step between the ranks: "
                f"{', '.join(names[:_NAMES_SHOWN])}{more}. If another optimizer trains them, pass "
                "both, as in CompressedOptimizer([first, second], model).",
                stacklevel=1,
            )


def watch_for_resumed_optimizer(synchronizer: Synchronizer) -> None:
    """A hook is never shown the optimizer, so this looks at the first that steps its parameters."""
    if synchronizer.method.state:
        _fresh_hooks.add(synchronizer)
        _look_at_all_optimizers()


def stop_watching(synchronizer: Synchronizer) -> None:
    _fresh_hooks.discard(synchronizer)


@functools.cache
def _look_at_all_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_a_step)


def _before_a_step(optimizer: Optimizer, *_: Any) -> None:
    for synchronizer in list(_fresh_hooks):
        stepped = {p for group in optimizer.param_groups for p in group["params"]}
        if stepped.isdisjoint(synchronizer.parameters.tensors):
            continue
        _fresh_hooks.discard(synchronizer)
        has_stepped = any(state and state.get("step", 1) for state in optimizer.state.values())
        if has_stepped and synchronizer.steps == 1:
            warnings.warn(
                "the optimizer has a state from earlier steps, but the hook starts afresh. If this "
                "run was resumed, what the hook had not sent yet is lost: save and load "
                "handle.state_dict() on each rank, or handle.portable_state_dict() on rank 0.",
                stacklevel=1,
            )
