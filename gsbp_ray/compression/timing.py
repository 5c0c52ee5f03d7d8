"""Times the parts of a step, for `ratio="auto"`."""

import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

import torch


class Timings:
    """Does nothing unless `active`, since it makes a GPU's host wait for the device."""

    def __init__(self, device: torch.device) -> None:
        self.active = False
        self._device = device
        self._seconds: dict[str, list[float]] = defaultdict(list)

    def now(self) -> float:
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        return time.perf_counter()

    def add(self, part: str, seconds: float) -> None:
        self._seconds[part].append(seconds)

    @contextmanager
    def of(self, part: str) -> Iterator[None]:
        started = self.now() if self.active else None
        yield
        if started is not None:
            self.add(part, self.now() - started)

    def take_medians(self) -> dict[str, float]:
        """Of each part that was timed since the last call. A pause to evaluate drops out."""
        seconds, self._seconds = self._seconds, defaultdict(list)
        return {part: statistics.median(times) for part, times in list(seconds.items()) if times}
