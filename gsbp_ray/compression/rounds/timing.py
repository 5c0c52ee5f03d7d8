"""Times the parts of a step for `ratio="auto"`, on a GPU by its own clock."""

import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


class Timings:
    """Does nothing unless `active`. Only `take` makes a GPU's host wait."""

    def __init__(self, device: torch.device) -> None:
        self.active = False
        self._device = device
        self._spans: dict[str, list[tuple[Any, Any]]] = defaultdict(list)

    def mark(self) -> Any:
        """This moment, for `add`."""
        if self._device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event

    def add(self, part: str, since: Any) -> None:
        self._spans[part].append((since, self.mark()))

    def count(self, part: str) -> int:
        return len(self._spans[part])

    @contextmanager
    def of(self, part: str) -> Iterator[None]:
        started = self.mark() if self.active else None
        yield
        if started is not None:
            self.add(part, started)

    def take(self) -> dict[str, list[float]]:
        """The seconds of each part, each time that it ran since the last call."""
        spans, self._spans = self._spans, defaultdict(list)
        return {part: [_seconds(*span) for span in own] for part, own in list(spans.items()) if own}


def typical(seconds: list[float]) -> float:
    """A pause, such as for an evaluation or for compiling, drops out."""
    return statistics.median_low(seconds)


def _seconds(start: Any, end: Any) -> float:
    if isinstance(start, float):
        return end - start
    end.synchronize()
    return start.elapsed_time(end) / 1000
