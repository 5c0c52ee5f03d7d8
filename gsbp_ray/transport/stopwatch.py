"""Adds up the time spent in sections of a step, without making a GPU wait for its host."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._seconds = 0.0
        self._unread: deque[tuple[Any, Any]] = deque()

    @contextmanager
    def running(self) -> Iterator[None]:
        if self._device.type != "cuda":
            started = time.perf_counter()
            yield
            self._seconds += time.perf_counter() - started
            return
        start = self._mark()
        yield
        self._unread.append((start, self._mark()))
        while self._unread and self._unread[0][1].query():
            self._read_oldest()

    def seconds(self) -> float:
        """The total so far. On a GPU this waits for the sections that are still running."""
        while self._unread:
            self._read_oldest()
        return self._seconds

    def _mark(self) -> Any:
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def _read_oldest(self) -> None:
        start, end = self._unread.popleft()
        end.synchronize()
        self._seconds += start.elapsed_time(end) / 1000
