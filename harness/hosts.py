"""Hosts on one machine: network namespaces joined by virtual links. Needs root."""

import ctypes
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from harness.delay_line import MTU, delay_line, open_tun

INTERFACE = "eth0"
_RENDEZVOUS_PORT = 29500


@dataclass(frozen=True)
class Host:
    namespace: str
    address: str

    def command(self, *words: str) -> list[str]:
        return ["ip", "netns", "exec", self.namespace, *words]

    def run(self, line: str) -> None:
        subprocess.run(self.command(*line.split()), check=True)

    @contextmanager
    def entered(self) -> Iterator[None]:
        """The calling thread, and what it starts, are on this host."""
        with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{self.namespace}") as host:
            _enter(host.fileno())
            try:
                yield
            finally:
                _enter(home.fileno())


def _enter(namespace: int) -> None:
    if ctypes.CDLL(None, use_errno=True).setns(namespace, 0):
        raise OSError(ctypes.get_errno(), "cannot enter a network namespace")


@contextmanager
def two_hosts(round_trip_s: float = 0) -> Iterator[list[Host]]:
    with ExitStack() as stack:
        hosts = [_add_host(stack, index) for index in range(2)]
        ends = []
        if round_trip_s:
            for host in hosts:
                with host.entered():
                    ends.append(open_tun(INTERFACE))
                stack.callback(os.close, ends[-1])
                host.run(f"ip link set {INTERFACE} mtu {MTU}")
        else:
            peer = f"peer name {INTERFACE} netns {hosts[1].namespace}"
            hosts[0].run(f"ip link add {INTERFACE} type veth {peer}")
        for host in hosts:
            _bring_up(host)
        if round_trip_s:
            stack.enter_context(delay_line(*ends, round_trip_s / 2))
        yield hosts


@contextmanager
def switched_hosts(count: int) -> Iterator[list[Host]]:
    """On one bridge, which is the first host's interface."""
    with ExitStack() as stack:
        first, *others = hosts = [_add_host(stack, index) for index in range(count)]
        first.run(f"ip link add {INTERFACE} type bridge")
        for index, host in enumerate(others):
            first.run(f"ip link add port{index} type veth peer {INTERFACE} netns {host.namespace}")
            first.run(f"ip link set port{index} master {INTERFACE} up")
        for host in hosts:
            _bring_up(host)
        yield hosts


@contextmanager
def hub_and_site_hosts(sites: int, port: int, round_trip_s: float) -> Iterator[list[Host]]:
    """The first is the hub's. The others have a link to it alone, and may connect to `port`."""
    with ExitStack() as stack:
        hub, *others = hosts = [_add_host(stack, index) for index in range(1 + sites)]
        for index, host in enumerate(others):
            ends = []
            for end, name, peer in (hub, f"site{index}", host), (host, INTERFACE, hub):
                with end.entered():
                    ends.append(open_tun(name))
                stack.callback(os.close, ends[-1])
                end.run(f"ip address add {end.address} peer {peer.address} dev {name}")
                end.run(f"ip link set {name} mtu {MTU} up")
            stack.enter_context(delay_line(*ends, round_trip_s / 2))
        for host in hosts:
            host.run("ip link set lo up")
            host.run("nft add table ip wall")
            host.run(
                "nft add chain ip wall in { type filter hook input priority 0 ; policy drop ; }"
            )
            host.run("nft add rule ip wall in iifname lo accept")
            host.run("nft add rule ip wall in ct state established accept")
        hub.run(f"nft add rule ip wall in tcp dport {port} accept")
        yield hosts


def _add_host(stack: ExitStack, index: int) -> Host:
    host = Host(f"gsbp-{os.getpid()}-{index}", f"10.77.0.{index + 1}")
    subprocess.run(["ip", "netns", "add", host.namespace], check=True)
    stack.callback(subprocess.run, ["ip", "netns", "delete", host.namespace], check=True)
    return host


def _bring_up(host: Host) -> None:
    host.run(f"ip address add {host.address}/24 dev {INTERFACE}")
    host.run(f"ip link set {INTERFACE} up")
    host.run("ip link set lo up")


def run_on(hosts: Sequence[Host], workers_per_host: int, *python_arguments: str) -> str:
    """Start workers with the variables that torchrun sets, and return what rank 0 prints."""
    processes = []
    for rank in range(len(hosts) * workers_per_host):
        node = rank // workers_per_host
        environment = os.environ | {
            "MASTER_ADDR": hosts[0].address,
            "MASTER_PORT": str(_RENDEZVOUS_PORT),
            "WORLD_SIZE": str(len(hosts) * workers_per_host),
            "RANK": str(rank),
            "GROUP_RANK": str(node),
            "LOCAL_RANK": str(rank % workers_per_host),
            "LOCAL_WORLD_SIZE": str(workers_per_host),
            "GLOO_SOCKET_IFNAME": INTERFACE,
            "OMP_NUM_THREADS": "1",
            "TORCH_CPP_LOG_LEVEL": "ERROR",  # the hosts have no names to look up
            "HF_HUB_OFFLINE": "1",
        }
        cores = sorted(os.sched_getaffinity(0))
        pinned = "taskset", "--cpu-list", str(cores[node % len(cores)])
        command = hosts[node].command(*pinned, sys.executable, *python_arguments)
        processes.append(
            subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)
        )
    try:
        outputs = [process.communicate()[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    if codes := [process.returncode for process in processes if process.returncode]:
        raise RuntimeError(f"workers ended with exit codes {codes}")
    return outputs[0]


def bytes_on_the_link() -> int:
    """What the calling host has sent and received, by the kernel's counters."""
    counters = Path(f"/sys/class/net/{INTERFACE}/statistics")
    return sum(int((counters / name).read_text()) for name in ("tx_bytes", "rx_bytes"))


def shape_own_link(rate: str | None, burst_kb: int = 256, interface: str = INTERFACE) -> None:
    """Limit what the calling host sends, to a rate such as 1gbit. None lifts the limit."""
    discipline = f"tbf rate {rate} burst {burst_kb}kb latency 50ms" if rate else "pfifo limit 10000"
    subprocess.run(f"tc qdisc replace dev {interface} root {discipline}".split(), check=True)
