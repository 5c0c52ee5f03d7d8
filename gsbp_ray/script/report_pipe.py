"""Carries a script's records to another process, which stores them. Sending never waits."""

import json
import math
import os
import queue
import subprocess
import sys
import threading
import warnings
from contextlib import suppress
from statistics import mean
from typing import IO, Any

MOST_WAITING = 10_000
_PATIENCE_AT_EXIT_S = 5


class ReportPipe:
    def __init__(self, path: str | None) -> None:
        """A job reads the pipe at `path`. Without a job, a process of our own does."""
        self._path = path
        self._reader: subprocess.Popen[str] | None = None
        self._waiting: queue.Queue[dict[str, Any] | None] = queue.Queue(MOST_WAITING)
        self._thread = threading.Thread(target=self._carry, name="gsbp-report", daemon=True)
        self._thread.start()

    def send(self, message: dict[str, Any] | None) -> None:
        with suppress(queue.Full):  # the totals in later records make up for it
            self._waiting.put_nowait(message)

    def close(self) -> None:
        self.send(None)
        self._thread.join(_PATIENCE_AT_EXIT_S)

    def _carry(self) -> None:
        try:
            with self._open() as pipe:
                for message in iter(self._waiting.get, None):
                    print(json.dumps(_with_numbers(message)), file=pipe, flush=True)
            if self._reader:  # in a container, it would end with the script
                self._reader.wait()
        except Exception as error:
            warn_once(f"the run's figures are no longer reported: {error}")

    def _open(self) -> IO[str]:
        if self._path:
            return open(os.open(self._path, os.O_WRONLY), "w")
        self._reader = subprocess.Popen(
            [sys.executable, "-P", "-m", "gsbp_ray.cli.reporter"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            text=True,
            start_new_session=True,  # it outlives a Ctrl-C, to say how the run ended
        )
        assert self._reader.stdin
        return self._reader.stdin


def warn_once(text: str) -> None:
    with suppress(Warning):  # where warnings are errors
        warnings.warn(f"gsbp-ray: {text}", stacklevel=1)


def _with_numbers(message: dict[str, Any]) -> dict[str, Any]:
    """Here, and not in the step, since reading a tensor waits for its GPU."""
    if "figures" not in message:
        return message
    figures = {}
    for name, values in message["figures"].items():
        numbers = [float(value) for value in values]
        # Not `fmean`, whose sum overflows.
        figures[name] = mean(numbers) if all(map(math.isfinite, numbers)) else None
    return message | {"figures": figures}
