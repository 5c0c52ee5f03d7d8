"""A private Ray head that contacts nothing outside the machine, and ends with its owner."""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

import httpx

from gsbp_ray.cluster.head.fork_client import FORK_SERVER
from gsbp_ray.cluster.head.keeper import AND, HEAD_ENDED, HEAD_FOLDER
from gsbp_ray.errors import SetupError
from gsbp_ray.extras import needs_whole_install
from gsbp_ray.training.allocator import allocator_environment

START_TIMEOUT_S = 300
LOOPBACK = "127.0.0.1"


@dataclass(frozen=True)
class Head:
    address: str
    token_path: Path
    job_variables: Mapping[str, str]


@contextmanager
def embedded_head(storage: str, fork_workers: bool) -> Iterator[Head]:
    """Forked workers start at once, but with this Python's packages already imported."""
    if not find_spec("ray"):
        raise SetupError(needs_whole_install("Ray"))
    # Ray puts its sockets in here, and their paths may have only about 100 characters.
    folder = Path(tempfile.mkdtemp(prefix="gsbp-", dir="/tmp"))
    # With this file in its home, Ray does not ask cloud metadata services where it runs.
    (folder / "ray_bootstrap_config.yaml").write_text("{}\n")
    token_path = folder / "token"
    token_path.write_text(secrets.token_hex(32))
    gcs_port, dashboard_port = _free_ports(2)
    command = [
        *(sys.executable, "-m", "ray.scripts.scripts", "start", "--head", "--block"),
        f"--node-ip-address={LOOPBACK}",
        f"--port={gcs_port}",
        f"--dashboard-host={LOOPBACK}",
        f"--dashboard-port={dashboard_port}",
        # If a port of our choice were taken meanwhile, the agent would live on and take no job.
        "--dashboard-agent-listen-port=0",
        "--min-worker-port=0",  # any free ones, so that several heads can share a machine
        "--max-worker-port=0",
        "--object-store-memory=200000000",  # tensors never pass through it
        f"--temp-dir={folder}",
    ]
    # The head has a home of its own; jobs need the user's, for caches and credentials.
    job_variables = {"HOME": str(Path.home())}
    if fork_workers:
        command += [AND, *_fork_server(folder / "forks", job_variables)]
        job_variables[FORK_SERVER] = str(folder / "forks")
    with (folder / "start.log").open("wb") as log:
        keeper = subprocess.Popen(
            [sys.executable, "-m", "gsbp_ray.cluster.head.keeper", str(folder), *command],
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=subprocess.STDOUT,
            env=_environment(folder, token_path, storage),
            start_new_session=True,  # Ctrl-C reaches the owner alone, which then ends the head
        )
    with keeper:  # closes the pipe, and waits
        head = Head(f"http://{LOOPBACK}:{dashboard_port}", token_path, job_variables)
        _await_start(head, folder / "start.log")
        yield head


def _fork_server(path: Path, job_variables: Mapping[str, str]) -> list[str]:
    """Its command, with the variables that a worker reads before the fork."""
    # A pool of threads would not survive the fork. Workers set their own number.
    variables = {**job_variables, **allocator_environment(), "OMP_NUM_THREADS": "1"}
    settings = [f"{name}={value}" for name, value in variables.items()]
    return ["env", *settings, sys.executable, "-m", "gsbp_ray.cluster.head.fork_server", str(path)]


def _environment(folder: Path, token_path: Path, storage: str) -> Mapping[str, str]:
    foreign = (
        "RAY_ADDRESS",
        "RAY_API_SERVER_ADDRESS",
        "RAY_AUTH_TOKEN",
        "GSBP_TOKEN",
        "GSBP_DATABASE",
    )
    loopback_interface = socket.if_indextoname(1)
    return {name: value for name, value in os.environ.items() if name not in foreign} | {
        "HOME": str(folder),
        HEAD_FOLDER: str(folder),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
        "GSBP_STORAGE": storage,  # so that `ray job submit` runs land where the owner looks
        "GLOO_SOCKET_IFNAME": loopback_interface,
        "NCCL_SOCKET_IFNAME": loopback_interface,
        # On a busy machine, Ray's parts would give up on each other after a minute or less.
        "RAY_DASHBOARD_STARTUP_TIMEOUT_S": str(START_TIMEOUT_S),
        "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT": str(START_TIMEOUT_S),
        "RAY_gcs_server_port_wait_time_s": str(START_TIMEOUT_S),
        "RAY_agent_register_timeout_ms": str(1000 * START_TIMEOUT_S),
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN_PATH": str(token_path),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or Ray swaps 127.0.0.1 for a real address
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        # Idle workers would serve no job, as each has a runtime environment of its own.
        "RAY_enable_worker_prestart": "0",
        "RAY_prestart_worker_first_driver": "0",
        "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # a process for each job, and no node to drain
        "no_proxy": ",".join(filter(None, [os.environ.get("no_proxy"), LOOPBACK])),
    }


def _free_ports(count: int) -> list[int]:
    with ExitStack() as held:
        servers = [held.enter_context(socket.create_server((LOOPBACK, 0))) for _ in range(count)]
        return [server.getsockname()[1] for server in servers]


def _await_start(head: Head, log: Path) -> None:
    headers = {"Authorization": f"Bearer {head.token_path.read_text()}"}
    deadline = time.monotonic() + START_TIMEOUT_S
    with httpx.Client(base_url=head.address, headers=headers, trust_env=False) as client:
        while time.monotonic() < deadline and HEAD_ENDED not in log.read_text():
            time.sleep(0.1)
            try:
                if (
                    "Ray runtime started" in log.read_text()
                    and client.get("/api/version").is_success
                ):
                    return
            except httpx.TransportError:
                continue
    raise SetupError(f"the embedded Ray head did not start:\n{log.read_text()[-2000:]}")
