"""One rank of a user's script: its process, its output, and what its end means."""

import os
import re
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from gsbp_ray.cluster.failures import WorkerError, names_a_device_error
from gsbp_ray.errors import ExchangeError
from gsbp_ray.records.causes import Cause, Interruption
from gsbp_ray.runs.recording.log_capture import strip_ansi
from gsbp_ray.script.job import BACKEND, die_with_parent
from gsbp_ray.spec.sites import REMOVED

_POLL_S = 0.1
# A rank that has only lost its peer waits so long, so that the peer's own error comes first.
_ECHO_DELAY_S = 10
_LOST_PEER = re.compile(
    r"ExchangeError|Connection (closed|reset) by peer|gloo/transport/|Dist(Network|Store)Error"
)
# What NCCL and CUDA say to a script that takes each rank to have a card of its own.
_WANTS_OWN_GPU = re.compile("Duplicate GPU|are using the same GPU|invalid device ordinal")
_RANK_PREFIX = re.compile(r"^\[rank\d+]: ?")
_EXCEPTION = re.compile(r"[\w.]*(Error|Exception|Interrupt)\b")


class ScriptProcess:
    def __init__(
        self,
        path: Path,
        arguments: Sequence[str],
        variables: Mapping[str, str],
        rank: int,
        shares_gpu: bool,
    ) -> None:
        self._rank, self._shares_gpu = rank, shares_gpu
        self._process = subprocess.Popen(
            [sys.executable, "-u", path, *arguments],
            cwd=path.parent,
            env=os.environ | variables,
            stdin=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            text=True,
            errors="backslashreplace",
            preexec_fn=die_with_parent,
        )
        self._last_lines: deque[str] = deque(maxlen=100)
        self._copier = threading.Thread(target=self._copy_errors, daemon=True)
        self._copier.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()

    def wait(self, interruption: Callable[[], Interruption]) -> Interruption:
        """Returns what kept it from finishing, and raises if it fails."""
        while self._process.poll() is None:
            if asked := interruption():
                self._process.terminate()
                self._process.wait()  # the driver keeps the time limit
                self._copier.join(1)
                return asked
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_POLL_S)
        self._copier.join(1)  # a process that the script has left behind may hold the pipe
        if not (code := self._process.returncode):
            return Interruption.NONE
        error, who = self._last_error(), f"the script's rank {self._rank}"
        if self._shares_gpu and (found := _WANTS_OWN_GPU.search("".join(self._last_lines.copy()))):
            raise WorkerError(
                Cause.JOB_ERROR,
                f"{who} failed with '{found[0]}'. With cluster.gpus_per_worker below 1, a script "
                f"must use the backend in {BACKEND}, which is gloo, and the device cuda:0",
            )
        if error.endswith(REMOVED):
            raise WorkerError(Cause.REQUESTED, REMOVED)
        if _LOST_PEER.search(error):
            time.sleep(_ECHO_DELAY_S)
            if asked := interruption():
                return asked
            raise ExchangeError(f"{who} lost its peers: {error}")
        if code < 0:
            raise WorkerError(Cause.WORKER_LOST, f"{who} was killed by signal {-code}")
        cause = Cause.WORKER_LOST if names_a_device_error(error) else Cause.JOB_ERROR
        raise WorkerError(cause, f"{who} ended with exit code {code}{error and ': '}{error}")

    def _copy_errors(self) -> None:
        assert self._process.stderr
        for line in self._process.stderr:
            sys.stderr.write(line)
            self._last_lines.append(line[:1000])

    def _last_error(self) -> str:
        """Libraries print warnings at exit, after the exception."""
        lines = [
            _RANK_PREFIX.sub("", strip_ansi(line)).rstrip() for line in self._last_lines.copy()
        ]
        likely = [*filter(_EXCEPTION.match, lines)] or [*filter(None, lines)]
        return likely[-1] if likely else ""
