"""The process from which a GPU worker's loaders are forked, since CUDA and NCCL survive no fork.

    python -m gsbp_ray.training.loader_server SOCKET_NUMBER WORKER_PID

It starts afresh, sees no GPU, and opens the task's data once for itself. So no data set has to be
pickled, and the loaders of every validation start at once.
"""

import logging
import multiprocessing
import os
import socket
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice, repeat
from multiprocessing.connection import Connection
from queue import SimpleQueue
from typing import Any, NamedTuple

import torch
from torch.utils.data._utils.pin_memory import pin_memory

from gsbp_ray.training.loaders import AHEAD, MakeBatch, Order, end_with, make_batches
from gsbp_ray.workloads.task import Task
from gsbp_ray.workloads.tasks import reopener

_READY_BATCHES = 2  # that wait in the worker, pinned


class _Request(NamedTuple):
    """Orders follow it, and then None. The answers are batches, and then None or an error."""

    open_task: Callable[[], Task] | None  # only in the first
    method: str
    processes: int
    authkey: bytes  # for fetching a batch's shared memory


class LoaderServer:
    """The worker's handle. It serves one task, and the process ends with it."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._has_task = device, False
        self._socket, theirs = socket.socketpair()
        variables = {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(sys.path)}
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno()), str(os.getpid())],
                env=os.environ | variables,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )

    def batches(self, method: Any, orders: Iterable[Order], processes: int) -> Iterator[Any]:
        """What `method`, which is bound to a task, makes of each order."""
        opener, self._has_task = None if self._has_task else reopener(method.__self__), True
        authkey = bytes(multiprocessing.current_process().authkey)
        # As arrays, since each tensor would take a block of shared memory.
        unsent = chain(((positions.numpy(), seed) for positions, seed in orders), repeat(None))
        answers: SimpleQueue[Any] = SimpleQueue()
        with self._connect(answers) as connection:
            _send(connection, _Request(opener, method.__name__, processes, authkey))
            try:
                for order in islice(unsent, AHEAD * processes + _READY_BATCHES):
                    _send(connection, order)
                for answer in iter(answers.get, None):
                    if isinstance(answer, Exception):
                        raise answer
                    _send(connection, next(unsent))
                    yield answer
            finally:
                _send(connection, None)

    def _connect(self, answers: SimpleQueue[Any]) -> Connection:
        ours, theirs = multiprocessing.Pipe()
        with theirs, suppress(ConnectionError):  # the thread reports that
            socket.send_fds(self._socket, [b"."], [theirs.fileno()])
        arguments = Connection(os.dup(ours.fileno())), answers
        threading.Thread(target=self._receive, args=arguments, daemon=True).start()
        return ours

    def _receive(self, connection: Connection, answers: SimpleQueue[Any]) -> None:
        torch.set_num_threads(1)  # for this thread, whose copies would take the loaders' cores
        try:
            with connection:
                while not isinstance(answer := connection.recv(), Exception | None):
                    answers.put(self._pinned(answer))
        except (EOFError, ConnectionError, FileNotFoundError):
            answer = RuntimeError(
                f"the loaders' server, process {self._process.pid}, has ended. "
                "Its node may have run out of memory"
            )
        except Exception as error:
            answer = error
        answers.put(answer)

    def _pinned(self, batch: Any) -> Any:
        """So that its copy to the GPU runs beside the host."""
        if self._device.type != "cuda":
            return batch
        with torch.cuda.device(self._device):
            return pin_memory(batch)


def _send(connection: Connection, message: Any) -> None:
    with suppress(ConnectionError):  # the other side has ended, and reading will say why
        connection.send(message)


def main(worker: socket.socket, worker_pid: int) -> None:
    end_with(worker_pid)
    logging.getLogger("gsbp_ray.workloads").setLevel(logging.ERROR)  # the worker has said it
    while handles := socket.recv_fds(worker, 1, 1)[1]:
        request = (connection := Connection(handles[0])).recv()
        multiprocessing.current_process().authkey = request.authkey
        if request.open_task:
            try:
                task = request.open_task()
            except Exception as error:
                traceback.print_exc()
                _send(connection, error)
                return
        arguments = connection, getattr(task, request.method), request.processes
        # Side by side: the training's batches wait while a validation takes its own.
        threading.Thread(target=_serve, args=arguments, daemon=True).start()


def _serve(connection: Connection, make_batch: MakeBatch, processes: int) -> None:
    orders = ((torch.from_numpy(at), seed) for at, seed in iter(connection.recv, None))
    with connection:
        try:
            for batch in make_batches(make_batch, orders, processes):
                connection.send(batch)
        except Exception as error:
            _send(connection, error)
        else:
            _send(connection, None)


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]))
