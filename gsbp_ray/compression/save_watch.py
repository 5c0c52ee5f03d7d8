"""Warns, while the run still goes on, if only some ranks have saved their own states."""

import warnings
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from gsbp_ray.collective.transport import Transport
from gsbp_ray.compression.agreement import name_ranks
from gsbp_ray.spec.decisions import MAX_DELAY

# After so many exchanges, every rank has come past the step at which this one saved.
_EXCHANGES_TO_WAIT = MAX_DELAY + 2


class _Noticing(dict[str, Any]):
    """Tells when it is pickled, and comes back as a plain mapping."""

    on_pickle: Callable[[], None]

    def __reduce_ex__(self, _: Any) -> Any:
        self.on_pickle()
        return OrderedDict, (), None, None, iter(self.items())

    def __deepcopy__(self, _: Any) -> "_Noticing":
        copy = _Noticing({key: list(lines) for key, lines in self.items()})
        copy.on_pickle = self.on_pickle
        return copy


class SaveWatch:
    """Ranks tell each other through the group's store, as they save at no agreed moment."""

    def __init__(self, transport: Transport) -> None:
        self._store = transport.store
        self._rank, self._ranks = transport.rank, transport.world_size
        self._unchecked: int | None = None
        self._exchanges = 0
        self._has_warned = self._ranks == 1

    def watched(self, identity: dict[str, list[str]], steps: int) -> dict[str, list[str]]:
        """The part of a state whose pickling counts as saving that state."""
        noticing = _Noticing(identity)
        noticing.on_pickle = lambda: self._note_save(steps)
        return noticing

    def count_exchange(self) -> None:
        self._exchanges += 1
        if self._exchanges >= _EXCHANGES_TO_WAIT:
            self.check()

    def check(self) -> None:
        """Call it only once all ranks have come past the last save."""
        steps, self._unchecked = self._unchecked, None
        if steps is None or self._has_warned:
            return
        if missing := [r for r in range(self._ranks) if not self._store.check([_key(steps, r)])]:
            self._has_warned = True
            warnings.warn(
                f"rank {self._rank} saved its state_dict() at step {steps}, but "
                f"{name_ranks(missing)} did not, so that checkpoint cannot be resumed. Let every "
                "rank save its own, or call portable_state_dict() on all ranks and save rank 0's.",
                stacklevel=1,
            )

    def _note_save(self, steps: int) -> None:
        if self._ranks > 1:
            with suppress(RuntimeError):  # a save after the store's process has ended
                self._store.set(_key(steps, self._rank), "")
            if self._unchecked is None:
                self._unchecked, self._exchanges = steps, 0


def _key(steps: int, rank: int) -> str:
    return f"gsbp/saved/{steps}/{rank}"
