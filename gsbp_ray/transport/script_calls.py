"""Tells of the collective calls that a script makes by itself, where they pass through Python."""

import sys
from collections.abc import Callable
from functools import cache, wraps
from typing import Any
from weakref import WeakMethod

import torch.distributed as dist
from torch import Tensor

# Takes the group, and about how many bytes this rank sends.
Listener = Callable[[dist.ProcessGroup, int], None]

# A group's methods by the start of their names, which differ between torch's versions.
_CALLS = "allreduce", "allgather", "_allgather", "all_gather", "alltoall", "all_to_all", "barrier"
_CALLS += "broadcast", "reduce", "_reduce_scatter", "gather", "scatter", "send"  # type: ignore[assignment]
_listeners: list[WeakMethod[Listener]] = []


def listen(listener: Listener) -> None:
    """Call that method before each of them."""
    _install()
    _listeners[:] = [*(each for each in _listeners if each()), WeakMethod(listener)]


@cache
def _install() -> None:
    # On the group's class, since a script may have imported torch's functions by their names.
    for name in dir(dist.ProcessGroup):
        if name.startswith(_CALLS):
            setattr(dist.ProcessGroup, name, _announced(name, getattr(dist.ProcessGroup, name)))


def _announced(name: str, plain: Callable[..., Any]) -> Callable[..., Any]:
    trips = 2 if name.startswith("allreduce") else 1

    @wraps(plain)
    def call(group: dist.ProcessGroup, *arguments: Any, **keywords: Any) -> Any:
        if not sys._getframe(1).f_globals["__name__"].startswith(__package__):
            ranks, largest = group.size(), max(map(_bytes_in, arguments), default=0)
            sent = largest if name == "send" else trips * largest * (ranks - 1) // ranks
            for reference in _listeners:
                if listener := reference():
                    listener(group, sent)
        return plain(group, *arguments, **keywords)

    return call


def _bytes_in(argument: object) -> int:
    if isinstance(argument, Tensor):
        return _bytes_in(argument._values()) if argument.is_sparse else argument.nbytes
    return sum(map(_bytes_in, argument)) if isinstance(argument, list | tuple) else 0
