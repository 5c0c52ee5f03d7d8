"""Tells when a script fetches a parameter's `.data`, through which a write leaves no mark."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any
from weakref import WeakMethod

from torch import Tensor, nn

# By a parameter's id: each method to call, with the parameter's place in its list.
_listeners: dict[int, list[tuple[WeakMethod[Callable[[int], None]], int]]] = {}


def can_be_watched(parameter: Tensor) -> bool:
    """A subclass of `Tensor`, such as a shard, only poses as a `Parameter`."""
    return issubclass(type(parameter), nn.Parameter)


def watch_data(parameters: Sequence[Tensor], listener: Callable[[int], None]) -> None:
    """Call that method with a parameter's place, before its `.data` is fetched or replaced."""
    _install()
    for place, parameter in enumerate(parameters):
        living = [entry for entry in _listeners.get(id(parameter), ()) if entry[0]()]
        _listeners[id(parameter)] = [*living, (WeakMethod(listener), place)]


@cache
def _install() -> None:
    # On the class, since torch picks its fast paths by a parameter's exact type.
    plain: Any = Tensor.data

    def announce(parameter: Tensor) -> None:
        for reference, place in _listeners.get(id(parameter), ()):
            if listener := reference():
                listener(place)

    def get(parameter: Tensor) -> Tensor:
        announce(parameter)
        return plain.__get__(parameter)

    def replace(parameter: Tensor, values: Tensor) -> None:
        announce(parameter)
        plain.__set__(parameter, values)

    nn.Parameter.data = property(get, replace)  # type: ignore[assignment]
