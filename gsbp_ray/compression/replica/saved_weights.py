"""Makes the model's own `state_dict()` give the global weights, as far as one rank knows them."""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakMethod, WeakSet

import torch
from torch import Tensor, nn

from gsbp_ray.compression.replica.parameters import Parameters, Writer, flat_view
from gsbp_ray.compression.replica.sharding import local_part

Writers = Sequence[Writer]

# The hook looks these up, so that a model with it can still be pickled and copied.
_active: WeakSet["SavedWeights"] = WeakSet()


class SavedWeights:
    """A state's tensors are then copies. A change to one of them still reaches the model."""

    def __init__(
        self,
        model: nn.Module,
        parameters: Parameters,
        writers: Callable[[], Writers],
        expect_load: Callable[[], None],
    ) -> None:
        self._expect_load, self._is_given = WeakMethod(expect_load), False
        self._parameters, self._get_writers = parameters.source, WeakMethod(writers)
        self._of_source = parameters.writers_of_source
        self._index: dict[Tensor, int] = {p: i for i, p in enumerate(self._parameters.tensors)}
        self._state: dict[str, Any] | None = None  # that is being filled, or was last
        self._writers: Writers = []
        self._copies: dict[int, Tensor] = {}
        _active.add(self)
        for module in model.modules():
            holds_ours = any(p in self._index for p in module.parameters(recurse=False))
            if holds_ours and _show not in module._state_dict_hooks.values():
                module.register_state_dict_post_hook(_show)
                module.register_load_state_dict_pre_hook(_before_load)

    def take_back(self) -> None:
        """Forget the copies, but not what the script did to them. Call it before weights change."""
        copies, self._copies, self._state, self._writers = self._copies, {}, None, []
        writers = self._current_writers() if copies else []
        changed = [  # by this rank's shard alone, since a DTensor would ask its peers
            index
            for index, given in copies.items()
            if (write := writers[index])
            and not torch.equal(local_part(given), local_part(self._copy(index, write)))
        ]
        if changed:
            self._announce_load()
        for index in changed:
            self._parameters.views[index].copy_(flat_view(copies[index]))

    def before_load(self, module: nn.Module) -> None:
        if any(parameter in self._index for parameter in module.parameters(recurse=False)):
            self._announce_load()

    def _announce_load(self) -> None:
        """Once after a state was given out."""
        is_given, self._is_given = self._is_given, False
        if is_given and (expect_load := self._expect_load()):
            expect_load()

    def replace(self, state: dict[str, Any], key: str, parameter: Tensor) -> None:
        index = self._index.get(parameter)
        # A module may save something else under the name, such as a converted copy.
        if index is None or not local_part(state[key]).is_set_to(local_part(parameter)):
            return
        if state is not self._state:
            self.take_back()
            self._state, self._writers = state, self._current_writers()
        if write := self._writers[index]:
            if index not in self._copies:  # tied weights must stay one tensor
                self._copies[index] = self._copy(index, write)
            state[key], self._is_given = self._copies[index], True

    def _current_writers(self) -> Writers:
        writers = self._get_writers()
        return self._of_source(writers()) if writers else [None] * len(self._index)

    @torch.no_grad()
    def _copy(self, index: int, write: Callable[[Tensor], None]) -> Tensor:
        copy = torch.empty_like(self._parameters.tensors[index])
        write(flat_view(copy))
        return copy


def _show(module: nn.Module, state: dict[str, Any], prefix: str, _: Any) -> None:
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        if state.get(prefix + name, parameter) is not parameter:  # it is, with keep_vars
            for saved in _active:
                saved.replace(state, prefix + name, parameter)


def _before_load(module: nn.Module, *_: Any) -> None:
    for saved in _active:
        saved.before_load(module)
