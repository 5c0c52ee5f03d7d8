"""Lets a site's thread answer from the middle of a step that a GPU is still working through."""

import threading
from collections import deque
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch


class OrderedLock(threading.Condition):
    """On a GPU, work that is queued under it runs in the order in which the threads held it.

    The site's thread has a stream of its own, so its work does not wait for the script's passes.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._own = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._scripts = self._own and torch.cuda.current_stream(device)
        self._released: Any = self._scripts and self._scripts.record_event()
        self._thread: int | None = None

    def as_the_sites_thread(self) -> AbstractContextManager[object]:
        self._thread = threading.get_ident()
        return torch.cuda.stream(self._own) if self._own else nullcontext()

    def __enter__(self) -> Any:
        entered = super().__enter__()
        if self._own and threading.get_ident() == self._thread:
            self._own.wait_event(self._released)
        return entered

    def __exit__(self, *exception: Any) -> None:
        self._hand_over()
        super().__exit__(*exception)

    def wait(self, timeout: float | None = None) -> bool:
        self._hand_over()
        return super().wait(timeout)

    def _hand_over(self) -> None:
        if self._own and self._scripts:
            if threading.get_ident() == self._thread:
                self._scripts.wait_stream(self._own)
            else:
                self._released = self._scripts.record_event()


class DeviceClock:
    """How long a GPU has taken for each step, which its host has only queued. It never waits."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._start = device, None
        self._unread: deque[tuple[Any, Any]] = deque()

    def begin_step(self) -> None:
        self._start = self._mark()

    def end_step(self) -> list[float]:
        """The seconds of the steps that it has finished since the last call."""
        if self._start:
            self._unread.append((self._start, self._mark()))
        self._start, seconds = None, []
        while self._unread and self._unread[0][1].query():
            start, end = self._unread.popleft()
            seconds.append(start.elapsed_time(end) / 1000)
        return seconds

    def wait(self) -> None:
        """For what has been queued so far."""
        if event := self._mark():
            event.synchronize()

    def _mark(self) -> Any:
        if self._device.type != "cuda":
            return None
        return torch.cuda.current_stream(self._device).record_event(torch.cuda.Event(True))
