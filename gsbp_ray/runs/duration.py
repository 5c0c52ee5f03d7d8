import time
from typing import TypeVar

from gsbp_ray.runs.lifecycle import Lasting

Value = TypeVar("Value")


class Duration:
    """Times a condition by this machine's clock, since another's may be off."""

    def __init__(self) -> None:
        self._since: float | None = None
        self._kind: object = None

    def of(self, value: Value | None, kind: object = None) -> Lasting[Value] | None:
        """The time begins anew after a `value` of None, and with another `kind`."""
        if value is None:
            self._since = None
            return None
        if self._since is None or kind != self._kind:
            self._since, self._kind = time.monotonic(), kind
        return Lasting(value, time.monotonic() - self._since)
