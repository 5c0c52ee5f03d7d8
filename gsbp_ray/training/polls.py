"""Asks all workers whether to leave or to save, and for their figures, while training goes on."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from gsbp_ray.records.causes import Interruption
from gsbp_ray.records.run import Metric
from gsbp_ray.training.meter import Reading
from gsbp_ray.transport.channel import Channel

# However seldom a job records, its workers ask each other this often whether to leave.
POLL_EVERY_STEPS = 10
# An answer is left on its way for the steps that fit into this time, so a stop is no later than
# that. Beside slower steps, a wait for the link is short.
PATIENCE_MS = 2000


class Requests(NamedTuple):
    """What one worker asks for. An answer has the highest of each."""

    interruption: Interruption
    checkpoint: bool


Answer = tuple[Requests, Metric | None]


class Polls:
    """All workers make the same calls, and so take each answer after the same step."""

    def __init__(self, channel: Channel, requests: Callable[[], Requests]) -> None:
        self._channel, self._requests = channel, requests
        self._open: deque[tuple[int, Callable[[], Answer]]] = deque()
        # In steps. It follows from the last answer, which all workers have.
        self.lag = 0

    def start(self, step: int, step_ms: float, reading: Reading | None = None) -> None:
        own = [*self._requests(), step_ms, *(reading.figures if reading else [])]
        gathered = self._channel.start_all_gather(torch.tensor(own, device=self._channel.device))

        def answer() -> Answer:
            rows = gathered().cpu()
            interruption, checkpoint, slowest_ms = rows[:, :3].amax(0).tolist()
            if self._channel.world_size > 1:
                self.lag = min(int(PATIENCE_MS / slowest_ms), POLL_EVERY_STEPS)
            requests = Requests(Interruption(int(interruption)), bool(checkpoint))
            return requests, reading.combine(rows[:, 3:]) if reading else None

        self._open.append((step + self.lag, answer))

    def answers(self, due_by: float) -> Iterator[Answer]:
        """Waits for those that are due by that step, in the order of their polls."""
        while any(due <= due_by for due, _ in self._open):
            _, answer = self._open.popleft()
            yield answer()
