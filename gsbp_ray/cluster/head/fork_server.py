"""Imports what CPU jobs need, once, and forks Ray's worker processes for an embedded head.

    python -m gsbp_ray.cluster.head.fork_server SOCKET

Ray starts `fork_client` in place of Python. The fork takes over that client's command, environment
and streams, and each of the two ends with the other.
"""

import gc
import json
import logging
import os
import runpy
import signal
import socket
import sys
import threading
from importlib import import_module
from pathlib import Path

logger = logging.getLogger(__name__)

# A user's own modules are not among them, so each job sees those as they are on the disk.
PRELOADED = (
    "gsbp_ray.cluster.driver.ray_train",
    "gsbp_ray.cluster.worker.script",
    "gsbp_ray.cluster.worker.task",
    "gsbp_ray.compression.gsbp.kernels.cpu",
)


def main(path: str) -> None:
    Path(path).unlink(missing_ok=True)  # left by a server that died
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(path)
        listener.listen()
        _preload()  # clients wait in the listener's queue
        client = _fork_for_each_client(listener)
    _stand_in_for(client)


def _preload() -> None:
    gc.disable()
    try:
        for name in PRELOADED:
            import_module(name)
    except Exception:
        logger.exception("An import failed. A job that needs it will fail with this cause.")
    gc.freeze()  # a fork that searched these objects for garbage would copy all their pages
    gc.enable()


def _fork_for_each_client(listener: socket.socket) -> socket.socket:
    """Returns only in a fork."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # ended forks leave no zombies
    while True:
        client, _ = listener.accept()
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return client
        client.close()


def _stand_in_for(client: socket.socket) -> None:
    os.setpgid(0, 0)  # Ray kills a worker's whole group
    for number, stream in enumerate(socket.recv_fds(client, 1, 3)[1]):
        os.dup2(stream, number)
        os.close(stream)
    with client.makefile() as lines:
        request = json.loads(lines.readline())
    os.chdir(request["folder"])
    os.environ.clear()
    os.environ.update(request["environment"])
    import_module("numpy.random").seed()  # or all forks would draw the same numbers
    threading.Thread(target=_end_with, args=(client,), daemon=True).start()
    sys.argv = request["command"]
    runpy.run_path(sys.argv[0], run_name="__main__")


def _end_with(client: socket.socket) -> None:
    client.recv(1)
    os._exit(1)


if __name__ == "__main__":
    main(sys.argv[1])
