"""What a site needs to reach a hub: where it is, and the keys by which the two know each other."""

import base64
import re
import socket
from dataclasses import dataclass, field

import psutil
import zmq
from zmq.utils import z85

from gsbp_ray.errors import SetupError
from gsbp_ray.spec.sites import Address

_CODE = re.compile(r"gsbp1-([\w-]{86})@(\S+)", re.ASCII)


@dataclass(frozen=True)
class JoinCode:
    """Its keys are in ZeroMQ's Z85 text. Only `reveal` shows them."""

    address: Address
    hub_key: bytes = field(repr=False)  # the public one
    site_secret: bytes = field(repr=False)

    @classmethod
    def parse(cls, text: str) -> "JoinCode":
        if not (found := _CODE.fullmatch(text.strip())):
            raise SetupError(
                "this is not a whole join code. One is gsbp1-, then 86 characters, then "
                "@HOST:PORT; the hub prints it, and keeps it in the file join-code."
            )
        keys = base64.urlsafe_b64decode(f"{found[1]}==")
        return cls(Address.parse(found[2]), z85.encode(keys[:32]), z85.encode(keys[32:]))

    @property
    def site_key(self) -> bytes:
        """The public one."""
        return zmq.curve_public(self.site_secret)

    def reveal(self) -> str:
        keys = base64.urlsafe_b64encode(z85.decode(self.hub_key) + z85.decode(self.site_secret))
        return f"gsbp1-{keys.decode().rstrip('=')}@{self.address}"


def reachable_at(listen: Address) -> Address:
    """Where a hub listens on all interfaces: the first of them that is up and not loopback."""
    if not listen.is_wildcard:
        return listen
    is_up = {name: stats.isup for name, stats in psutil.net_if_stats().items()}
    hosts = [
        entry.address
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if is_up.get(name) and entry.family == socket.AF_INET
    ]
    return listen._replace(host=min(hosts, key=lambda host: host.startswith("127.")))
