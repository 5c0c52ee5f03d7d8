"""Runs the service: its port, its database, its Ray cluster, and their orderly end."""

import logging
import secrets
import socket
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import uvicorn

from gsbp_api import ray_jobs
from gsbp_api.access import Access, is_loopback
from gsbp_api.app import create_app
from gsbp_api.database import JobRow, open_database
from gsbp_api.dependencies import Service
from gsbp_api.job_store import JobStore
from gsbp_api.monitor import Monitor
from gsbp_api.sessions import Sessions
from gsbp_ray.errors import SetupError
from gsbp_ray.records.causes import Cause, strongest_stop
from gsbp_ray.runs.launch import Launch
from gsbp_ray.runs.storage import Storage

logger = logging.getLogger(__name__)

SAVING_LIMIT_S = 60


@dataclass(frozen=True)
class Server:
    url: str
    service: Service
    thread: threading.Thread


@contextmanager
def running_server(
    host: str,
    port: int,
    home: Path,
    storage: Storage,
    access: Access,
    ray_address: str | None = None,
    runtime_env: Mapping[str, Any] | None = None,
    database: str | None = None,
) -> Iterator[Server]:
    if not is_loopback(host) and not access.token:
        raise SetupError(f"serving on {host} needs a token: set GSBP_TOKEN to a long secret")
    with ExitStack() as stack:
        # What can be refused comes before the slow start of Ray.
        listener = stack.enter_context(_listen(host, port))
        engine, lock = stack.enter_context(open_database(home, database))
        store = JobStore(engine, storage, None if database else _service_id(home))
        ray = stack.enter_context(ray_jobs.connect(ray_address, storage, runtime_env))
        if ray.is_embedded:
            stack.callback(_let_jobs_save, store)

        sessions = Sessions(home / "sessions", access.token or "")
        service = Service(store, ray, Monitor(store, ray, lock), access, sessions)
        config = uvicorn.Config(
            create_app(service),
            log_level="warning",
            timeout_graceful_shutdown=5,
            # Longer than clients keep an idle connection, or a request could cross its closing.
            timeout_keep_alive=75,
        )
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        stack.callback(thread.join)
        stack.callback(setattr, server, "should_exit", True)
        while not server.started:
            if not thread.is_alive():
                raise SetupError("the service did not start; the cause is printed above")
            time.sleep(0.05)
        shown_host = f"[{host}]" if ":" in host else host
        yield Server(f"http://{shown_host}:{listener.getsockname()[1]}", service, thread)


def _service_id(home: Path) -> str:
    """Kept beside `jobs.db`, so that a new one can tell this service's runs from others'."""
    path = home / "service.id"
    if not path.exists():
        path.write_text(secrets.token_hex(8))
    return path.read_text()


def _listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=2048)
        # Inherited by its connections. Without it, an answer in two writes waits 40 ms.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return listener
    except OSError as error:
        raise SetupError(f"cannot listen on {host}, port {port}: {error.strerror}") from error


def _let_jobs_save(store: JobStore) -> None:
    """The embedded head is about to take its jobs with it. They continue at the next start."""
    rows = [row for row in store.in_states("starting", "running") if row.posted]
    deadline = time.monotonic() + SAVING_LIMIT_S
    if rows:
        logger.info("Letting running jobs save a checkpoint. Ctrl-C leaves at once.")
    with suppress(KeyboardInterrupt):
        while (
            rows := [r for r in rows if not _has_ended(store, r)]
        ) and time.monotonic() < deadline:
            time.sleep(0.2)


def _has_ended(store: JobStore, row: JobRow) -> bool:
    """If not, it is asked to. One that its user is stopping has no time left to validate."""
    folder = store.storage.folder(row.id)
    try:
        if Launch.latest(folder).read_result():
            return True
        asked = strongest_stop(row.stop, folder.read_stop())
        is_users = asked not in (None, Cause.SHUTDOWN)
        folder.request_stop(Cause.TERMINATED if is_users else Cause.SHUTDOWN)
    except (OSError, ValueError):
        pass  # the storage may be back before the deadline
    return False
