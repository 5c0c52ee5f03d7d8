"""Carries what a script prints to its job's log, through the run's folder.

Ray forwards a worker's lines late, and drops those that are on their way when the driver ends.
"""

import sys
import threading
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from itertools import count

from gsbp_ray.runs.store.files import Files
from gsbp_ray.spec.script import HIDDEN

# Of each rank in each attempt. Beyond the first, only the last is kept.
MOST_CHARACTERS, LAST_CHARACTERS = 2**26, 2**20
_FOLDER, _PART, _LAST, _ENDED = "output", ".part", ".last", ".ended"
_SHORTEST_SECRET = 8  # hiding a value such as 1 would make a log unreadable


class ScriptOutput:
    """One rank's side. Any thread may write."""

    def __init__(self, files: Files, attempt: int, rank: int, secrets: Iterable[str]) -> None:
        self._files, self._attempt, self._rank = files, attempt, rank
        lines = (line for secret in secrets for line in secret.splitlines())
        self._secrets = sorted((s for s in lines if len(s) >= _SHORTEST_SECRET), key=len)[::-1]
        self._lock, self._storing, self._numbers = threading.Lock(), threading.Lock(), count()
        self._unstored: list[str] = []
        self._last: deque[str] = deque()
        self._written = self._last_size = self._left_out = self._stored_until = 0

    def without_secrets(self, text: str) -> str:
        for secret in self._secrets:
            text = text.replace(secret, HIDDEN)
        return text

    def write(self, line: str) -> None:
        line = f"[rank {self._rank}] " * bool(self._rank) + self.without_secrets(line).rstrip("\n")
        with self._lock:
            self._written += len(line) + 1
            if self._written <= MOST_CHARACTERS:
                self._unstored.append(f"{line}\n")
                return
            self._last.append(f"{line}\n")
            self._last_size += len(line) + 1
            while self._last_size > LAST_CHARACTERS and len(self._last) > 1:
                self._last_size -= len(self._last.popleft())
                self._left_out += 1

    def store(self) -> None:
        """What the storage does not take stays for the next call."""
        with self._storing, suppress(OSError):
            with self._lock:
                lines, last, written = list(self._unstored), list(self._last), self._written
                gap = f"[Left out: {self._left_out:,} lines of rank {self._rank}.]\n"
                last[:0] = [gap] * bool(self._left_out)
            if lines:
                self._put(f"{next(self._numbers):010d}-{self._rank}{_PART}", lines)
                del self._unstored[: len(lines)]
            if last and written > self._stored_until:
                self._put(f"rank-{self._rank}{_LAST}", last)
            self._stored_until = written

    def note_success(self) -> None:
        with suppress(OSError):
            self._put(f"{self._rank}{_ENDED}", [])

    def ranks_that_succeeded(self) -> list[int]:
        names = (name.partition("-") for name in self._files.names_in(_FOLDER))
        own = (rest for attempt, _, rest in names if int(attempt) == self._attempt)
        return sorted(int(name.removesuffix(_ENDED)) for name in own if name.endswith(_ENDED))

    def _put(self, name: str, lines: list[str]) -> None:
        content = "".join(lines).encode(errors="backslashreplace")
        self._files.write(f"{_FOLDER}/{self._attempt:04d}-{name}", content)


def print_script_output(files: Files, is_over: bool) -> None:
    """The driver's side. Once an attempt `is_over`, its ranks' last lines come too."""
    for name in files.names_in(_FOLDER):
        if is_over or name.endswith(_PART):
            sys.stdout.write((files.read(f"{_FOLDER}/{name}") or b"").decode())
            files.remove(f"{_FOLDER}/{name}")
    sys.stdout.flush()
