"""Whether other nodes could reach a script that torchrun starts here. It needs no Ray."""

import os
import socket
from pathlib import Path

import psutil

from gsbp_ray.doctor.check_up import Finding


def check_host() -> Finding:
    """Gloo gives its peers the address of the host's name, unless an interface is named."""
    addresses = {
        name: entry.address
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET and not entry.address.startswith("127.")
    }
    host = socket.gethostname()
    if chosen := os.environ.get("GLOO_SOCKET_IFNAME"):
        if all(name in addresses for name in chosen.split(",")):
            return Finding(topic="host", ok=True, text=f"gloo uses {chosen}")
        trouble = f"GLOO_SOCKET_IFNAME is {chosen}, which other nodes cannot reach"
    else:
        try:
            address = socket.gethostbyname(host)
        except OSError:
            address = "no address"
        if address in addresses.values():
            return Finding(topic="host", ok=True, text=f"{host} resolves to {address}")
        trouble = f"{host} resolves to {address}, so under torchrun other nodes cannot reach gloo"
    if not addresses:
        return Finding(topic="host", ok=False, text=f"{trouble}, and there is no network interface")
    best = min(addresses, key=lambda name: name not in _with_default_route())
    others = ", ".join(f"{name} ({addresses[name]})" for name in addresses if name != best)
    advice = (
        f"Give torchrun --local-addr {addresses[best]}"
        + f" (the other interfaces are {others})" * bool(others)
        + f", and before it run: export GLOO_SOCKET_IFNAME={best}"
    )
    return Finding(topic="host", ok=False, text=f"{trouble}. {advice}")


def _with_default_route() -> set[str]:
    routes = (line.split() for line in Path("/proc/net/route").read_text().splitlines())
    return {route[0] for route in routes if route[1] == "00000000"}
