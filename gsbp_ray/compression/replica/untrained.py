"""Frozen parameters and buffers that the script derives from its own rank's weights.

A merged LoRA base, a pruning mask or a teacher would be the same on all ranks under DDP.
"""

from collections.abc import Iterable
from functools import cache
from typing import Any
from weakref import WeakSet

from torch import Tensor, nn
from torch.nn.modules.module import register_module_buffer_registration_hook

from gsbp_ray.compression.replica.buffers import is_running_statistic
from gsbp_ray.compression.replica.data_access import watch_data
from gsbp_ray.compression.replica.equalizing import broadcast_tensors, equalize_weights
from gsbp_ray.compression.replica.parameters import DTYPES, Parameters, describe, flat_view
from gsbp_ray.compression.replica.rank_local import is_rank_local
from gsbp_ray.compression.replica.sharding import local_part, reshard
from gsbp_ray.transport.links import Links

# One that changes more often than this would cost too many bytes, and waits for a validation.
_LEAST_STEPS_APART = 32
_living: WeakSet["Untrained"] = WeakSet()


class Untrained:
    """A model's tensors that this exchange does not carry. A step reads only their write counts."""

    def __init__(self, model: nn.Module, parameters: Parameters) -> None:
        self._model, self._trained = model, set(parameters.whole.values())
        reshard(model)
        named = model.named_parameters()
        self._frozen = {name: p for name, p in named if p not in self._trained}
        self._frozen_names = list(self._frozen)
        self._buffers: dict[str, tuple[dict[str, Any], str]] = {}
        self._list_buffers()
        self._marks, self._fetched = self._current_marks(), set[str]()
        self._changed_at: dict[str, int] = {}
        self._unequal: set[str] = set()  # as far as this rank knows
        self._restless: set[str] = set()
        watch_data(list(self._frozen.values()), self._note_fetch)
        _install()
        _living.add(self)

    def look(self, step: int) -> None:
        """For what has changed before this step."""
        if self.has_new_buffers:
            self._list_buffers()
        earlier, self._marks = self._marks, self._current_marks()
        if self._marks == earlier and not self._fetched:
            return
        changed = {name for name, mark in self._marks.items() if earlier.get(name) != mark}
        changed, self._fetched = changed | self._fetched, set()
        for name in changed - self._restless:
            if 0 < step - self._changed_at.get(name, step) < _LEAST_STEPS_APART:
                self._restless.add(name)
            self._changed_at[name] = step
        self._unequal |= changed

    def is_due(self, step: int) -> bool:
        """Whether one has changed, and has then been left alone for a step."""
        return bool(self._unequal) and bool(self._at_rest(step))

    def equalize_those_at_rest(self, links: Links, step: int) -> None:
        """All ranks call this and the next."""
        self._unequal -= self._equalize(links, self._at_rest(step))

    def equalize_frozen(
        self, links: Links, step: int, kept: dict[Tensor, Tensor] | None = None
    ) -> None:
        """Those that have changed. Their own values go into `kept`, if they are to come back."""
        self.look(step)
        if self._frozen:
            equal = self._equalize(links, self._unequal & self._frozen.keys(), kept)
            self._unequal -= equal if kept is None else set()

    def _at_rest(self, step: int) -> set[str]:
        return {name for name in self._unequal - self._restless if self._changed_at[name] < step}

    def _equalize(
        self, links: Links, names: Iterable[str], kept: dict[Tensor, Tensor] | None = None
    ) -> set[str]:
        """Parameters get their mean, and buffers rank 0's values. Returns what any rank named."""
        named = {name for names in links.world.gather_json(sorted(names)) for name in names}
        if not named:
            return named
        carried = {tensor for each in _living for tensor in each._trained}
        own = {name: t for name in named if (t := self._tensor(name)) is not None}
        own = {name: t for name, t in own.items() if t not in carried and not is_rank_local(t)}
        described = links.world.gather_json([f"{describe(t)} {name}" for name, t in own.items()])
        common = set.intersection(*map(set, described))
        tensors = [own[name] for name in sorted(own) if f"{describe(own[name])} {name}" in common]
        if kept is not None:
            kept |= {t: local_part(t).detach().to("cpu", copy=True) for t in tensors}
        averaged = {t: flat_view(t) for t in tensors if _can_be_averaged(t)}
        equalize_weights(links, list(averaged.values()), [True] * len(averaged))
        broadcast_tensors(links.world, [local_part(t) for t in tensors if t not in averaged])
        self.overlook_writes()
        return named

    def overlook_writes(self) -> None:
        """Those since the last look were our own."""
        self._marks = self._current_marks()

    def _tensor(self, name: str) -> Tensor | None:
        if name in self._buffers:
            buffers, key = self._buffers[name]
            return buffers.get(key)
        return self._frozen.get(name)

    def _current_marks(self) -> dict[str, object]:
        marks: dict[str, object] = {name: p._version for name, p in self._frozen.items()}
        for name, (buffers, key) in self._buffers.items():
            if (buffer := buffers.get(key)) is not None and not buffer.is_inference():
                marks[name] = id(buffer), buffer._version
        return marks

    def _list_buffers(self) -> None:
        """By their place, since a script may assign another tensor to it."""
        self.has_new_buffers = False
        self._buffers = {
            f"{prefix}.{key}": (module._buffers, key)
            for prefix, module in self._model.named_modules()
            for key in module._buffers.keys()  # noqa: SIM118  (a scripted module's is no dict)
            if key not in module._non_persistent_buffers_set
            and not (is_running_statistic(key) or key == "num_batches_tracked")
        }

    def _note_fetch(self, place: int) -> None:
        self._fetched.add(self._frozen_names[place])


def _can_be_averaged(tensor: Tensor) -> bool:
    part = local_part(tensor).detach()
    is_plain = type(part) is Tensor and part.dtype in DTYPES and part.is_contiguous()
    return isinstance(tensor, nn.Parameter) and is_plain and bool(part.numel())


@cache
def _install() -> None:
    def note(module: nn.Module, name: str, _: object) -> None:
        if name not in module._buffers:
            for each in _living:
                each.has_new_buffers = True

    register_module_buffer_registration_hook(note)
