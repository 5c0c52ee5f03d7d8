"""Where a hub listens, and which runs it can hold."""

import re
from typing import NamedTuple

from gsbp_ray.errors import SetupError

DEFAULT_LISTEN = "127.0.0.1:7070"
DEFAULT_GRACE_S = 5.0
MAX_SITES = 256
REMOVED = "this site was removed from the run"

_ADDRESS = re.compile(
    r"(?:([A-Za-z0-9][\w.-]{0,252})|\[([0-9A-Fa-f:.]{2,45})\]):(\d{1,5})", re.ASCII
)


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> "Address":
        found = _ADDRESS.fullmatch(text)
        if not found or int(found[3]) > 65535:
            raise SetupError(f"{text[:80]!r} is not an address such as 0.0.0.0:7070 or [::1]:7070")
        return cls(found[1] or found[2], int(found[3]))

    @property
    def is_wildcard(self) -> bool:
        return self.host in ("0.0.0.0", "::")

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def require_fit_for_sites(method: str, workers_per_replica: int | None) -> None:
    if method != "gsbp":
        raise SetupError(f"sites exchange with gsbp, and cannot with {method}")
    if workers_per_replica is not None:
        raise SetupError("a site's workers are one replica: leave out workers_per_replica")
