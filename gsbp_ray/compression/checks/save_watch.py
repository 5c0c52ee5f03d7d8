"""Warns, while the run still goes on, if only some ranks have saved their own states."""

import copy
import warnings
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from gsbp_ray.collective.transport import Transport
from gsbp_ray.compression.checks.agreement import name_ranks


class _Noticing(dict[str, Any]):
    """Tells when it is pickled, and comes back as a plain mapping."""

    on_pickle: Callable[[], None]

    def __reduce_ex__(self, _: Any) -> Any:
        self.on_pickle()
        return OrderedDict, (), None, None, iter(self.items())

    def __deepcopy__(self, _: Any) -> "_Noticing":
        copied = _Noticing(copy.deepcopy(dict(self)))
        copied.on_pickle = self.on_pickle
        return copied


class SaveWatch:
    """Ranks tell each other through flags, as they save at no agreed moment."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._rank, self._ranks = transport.rank, transport.world_size
        self._unchecked: int | None = None
        self._exchanges = 0
        self._has_warned = self._ranks == 1

    def watched(self, identity: dict[str, Any], steps: int) -> dict[str, Any]:
        """The part of a state whose pickling counts as saving that state."""
        noticing = _Noticing(identity)
        noticing.on_pickle = lambda: self._note_save(steps)
        return noticing

    def count_exchange(self, in_flight: int) -> None:
        """Another rank can be behind by the exchanges that are `in_flight`, and by one more."""
        self._exchanges += 1
        if self._exchanges >= in_flight + 2:
            self.check()

    def check(self) -> None:
        """Call it only once all ranks have come past the last save."""
        steps, self._unchecked = self._unchecked, None
        if steps is None or self._has_warned:
            return
        if missing := [
            r for r in range(self._ranks) if not self._transport.has_flag(_key(steps, r))
        ]:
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
                self._transport.set_flag(_key(steps, self._rank))
            if self._unchecked is None:
                self._unchecked, self._exchanges = steps, 0


def _key(steps: int, rank: int) -> str:
    return f"saved/{steps}/{rank}"
