"""One rank of a user's script: its process, its output, and what its end means."""

import os
import re
import secrets
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import dropwhile, takewhile
from pathlib import Path
from subprocess import PIPE
from typing import IO, Self

from gsbp_ray.cluster.failures import WorkerError, names_a_device_error
from gsbp_ray.errors import ExchangeError
from gsbp_ray.records.causes import Cause, Interruption
from gsbp_ray.runs.recording.log_capture import strip_ansi
from gsbp_ray.runs.recording.script_output import ScriptOutput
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
_TRACEBACK = "Traceback (most recent call last):"
# What libraries print at exit, after the exception.
_AT_EXIT = re.compile(
    r"(\[rank\d+]:)?\[[WEI]\d|.*Warning: |Exception ignored|terminate called|wandb: "
)
_LONGEST_LINE, _LONGEST_ERROR = 2**16, 2000
_SWEEPER = Path(__file__).with_name("sweeper.py")


class ScriptProcess:
    def __init__(
        self,
        path: Path,
        arguments: Sequence[str],
        variables: Mapping[str, str],
        rank: int,
        shares_gpu: bool,
        output: ScriptOutput,
    ) -> None:
        self._rank, self._shares_gpu, self._output = rank, shares_gpu, output
        name, mark = "GSBP_PROCESS_TREE", secrets.token_hex(16)
        self._sweeper = subprocess.Popen(
            [sys.executable, "-I", "-S", _SWEEPER, f"{name}={mark}"], stdin=PIPE, stdout=PIPE
        )
        self._process = subprocess.Popen(
            [sys.executable, "-u", path, *arguments],
            cwd=path.parent,
            env={**os.environ, **variables, name: mark},
            stdin=subprocess.DEVNULL,
            stdout=PIPE,
            stderr=PIPE,
            text=True,
            errors="backslashreplace",
            preexec_fn=die_with_parent,
        )
        self._last_lines: deque[str] = deque(maxlen=500)
        self._copiers = [
            threading.Thread(target=self._copy, args=[stream], daemon=True)
            for stream in (self._process.stdout, self._process.stderr)
        ]
        for copier in self._copiers:
            copier.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._end()

    def wait(self, interruption: Callable[[], Interruption]) -> Interruption:
        """Returns what kept it from finishing, and raises if it fails."""
        while self._process.poll() is None:
            if asked := interruption():
                self._process.terminate()
                self._process.wait()  # the driver keeps the time limit
                return asked
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_POLL_S)
        self._end()
        if not (code := self._process.returncode):
            self._output.note_success()
            return Interruption.NONE
        error, who = last_error(self._last_lines.copy()), f"the script's rank {self._rank}"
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
            if early := self._output.ranks_that_succeeded():
                raise WorkerError(
                    Cause.JOB_ERROR,
                    f"the script's rank {early[0]} ended with exit code 0 while rank {self._rank} "
                    "was still waiting for it. All ranks must take the same number of steps",
                )
            raise ExchangeError(f"{who} lost its peers: {error}")
        if code < 0:
            raise WorkerError(Cause.WORKER_LOST, f"{who} was killed by signal {-code}")
        cause = Cause.WORKER_LOST if names_a_device_error(error) else Cause.JOB_ERROR
        raise WorkerError(cause, f"{who} ended with exit code {code}{error and ': '}{error}")

    def _end(self) -> None:
        self._process.kill()
        self._process.wait()
        if self._sweeper.returncode is None:
            self._sweeper.communicate()
        for copier in self._copiers:
            copier.join(5)  # a process that has escaped the sweeper may hold the pipe

    def _copy(self, stream: IO[str]) -> None:
        for line in iter(lambda: stream.readline(_LONGEST_LINE), ""):
            self._output.write(line)
            if stream is self._process.stderr:
                self._last_lines.append(self._output.without_secrets(line)[:_LONGEST_ERROR])


def last_error(printed: Iterable[str]) -> str:
    """The last exception with all lines of its message, or else the last line."""
    lines = [_RANK_PREFIX.sub("", strip_ansi(line)).rstrip() for line in printed]
    starts = [
        number
        for number, line in enumerate(lines)
        if line == _TRACEBACK and not (number and lines[number - 1].startswith("Exception ignored"))
    ]
    if not starts:
        said = [line for line in lines if line and not _AT_EXIT.match(line)]
        return said[-1] if said else ""
    message = dropwhile(lambda line: line[:1] in ("", " "), lines[starts[-1] + 1 :])
    first = next(message, "")
    rest = takewhile(lambda line: not _AT_EXIT.match(line), message)
    return "\n".join([first, *rest]).strip()[:_LONGEST_ERROR]
