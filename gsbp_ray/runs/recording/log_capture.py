"""Copies what a process prints into its run's folder, where it outlives Ray's own job log."""

import logging
import re
import sys
import threading
import time
from typing import Any, TextIO

from gsbp_ray.runs.recording.recorder import chunk_interval_s
from gsbp_ray.runs.store.folder import RunFolder

_ANSI_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def strip_ansi(text: str) -> str:
    return _ANSI_CODE.sub("", text)


class _Tee:
    def __init__(self, stream: TextIO, copies: list[str]) -> None:
        self._stream, self._copies = stream, copies

    def write(self, text: str) -> int:
        self._copies.append(text)
        return self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


class LogCapture:
    """Takes over stdout and stderr for the rest of the process. Ray prints workers' lines there."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._unwritten: list[str] = []
        self._lock = threading.Lock()
        self._began = self._written_at = time.monotonic()
        sys.stdout = _Tee(sys.stdout, self._unwritten)
        sys.stderr = _Tee(sys.stderr, self._unwritten)
        log_to_stderr()

    def write_if_due(self) -> None:
        age_s, least_s = self._written_at - self._began, self._folder.files.poll_interval_s
        if time.monotonic() - self._written_at >= chunk_interval_s(age_s, least_s):
            self.write()

    def write(self) -> None:
        with self._lock:
            if count := len(self._unwritten):
                self._folder.add_log(strip_ansi("".join(self._unwritten[:count])))
                del self._unwritten[:count]
                self._written_at = time.monotonic()


def log_to_stderr() -> None:
    log_to(sys.stderr)


def log_to(stream: Any) -> None:
    handler = logging.StreamHandler(stream)
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    for package in ("gsbp_ray", "gsbp_api"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [handler], False
        logger.setLevel(logging.INFO)
