"""Accounts for a row's columns and a message's keys: each is read, listed or refused."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from gsbp_ray.errors import SetupError
from gsbp_ray.workloads.data.rows import UNREAD

_BOOKKEEPING = re.compile(
    r"(.*[ _-])?(u?u?id|idx|index|hash|category|categories|source|language|lang|url|date|count|"
    r"length|timestamp|licen[cs]e)|(num|n)_.*|unnamed: \d+|__index_level_\d+__|split|topic|subject|"
    r"tags?|type|task|domain|level|difficulty|model|dataset|meta|metadata|created(_at)?|"
)


def is_passed_over(name: str, ignored: Collection[str]) -> bool:
    """Whether it is an id, a category or the like, or the spec ignores it."""
    name = name.strip().lower()
    return bool(_BOOKKEEPING.fullmatch(name)) or name in map(str.lower, ignored)


class Fields:
    """Those of one row or message, in any letter case. An empty one counts as absent."""

    def __init__(self, values: Mapping[str, Any], place: str, ignored: Collection[str]) -> None:
        self._place, self._ignored = place, ignored
        self._left = dict(values)

    def take(self, *names: str) -> Any:
        """The first of these that is filled and not ignored, or else None."""
        for name in names:
            keys = [key for key in self._left if key.strip().lower() == name.lower()]
            for key in sorted(keys, key=lambda key: key != name):
                if key.lower() not in map(str.lower, self._ignored) and _is_filled(self._left[key]):
                    return self._left.pop(key)
        return None

    def peek(self, name: str) -> Any:
        return next((v for key, v in self._left.items() if key.strip().lower() == name), None)

    def unread(self, noun: str, adds_nothing: Callable[[str, Any], bool]) -> list[str]:
        """A note on each that was not taken. One that could carry meaning is refused."""
        notes = []
        for name, value in self._left.items():
            if value is UNREAD or _is_filled(value):
                if not (is_passed_over(name, self._ignored) or adds_nothing(name.lower(), value)):
                    raise SetupError(
                        f"data.path: {self._place} has the {noun} {name[:100]!r}, which would not "
                        "be trained on. Move it into a message, or list it in data.ignore_columns"
                    )
                notes.append(f"the {noun} {name[:100]!r} is not used")
        return notes


def _is_filled(value: Any) -> bool:
    return value is not UNREAD and value not in (None, "", [], {})
