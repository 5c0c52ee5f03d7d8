"""When a site answers a round, and when it waits for one.

A round is due at a site after `every` of its own steps, and it closes only once it is due
somewhere. So the fastest site sets the pace. A slower one answers by the clock, from the middle of
its step, and therefore holds up nobody.
"""

import statistics
from collections import deque
from collections.abc import Iterable

from gsbp_ray.exchange.hub.protocol.messages import Plan, Progress

# Sites whose steps differ by less than this take the same number of them.
IN_STEP = 1.15
# A step that takes this much longer than usual is a pause, such as for an evaluation.
_PAUSE_FACTOR, _PAUSE_S = 2, 0.02
_TIMED_STEPS = 9


class Pacing:
    def __init__(self) -> None:
        self._durations: deque[float] = deque(maxlen=_TIMED_STEPS)
        self._on_device: deque[float] = deque([0.0], maxlen=_TIMED_STEPS)
        self._computing_since: float | None = None
        self._round, self._last_due = 0, 0  # the next to fall due, and the step of the one before
        self._lands_at: dict[int, int] = {}

    @property
    def step_s(self) -> float:
        """Without the waiting. It is 0 until it is known."""
        return max(map(statistics.median_low, (self._durations or [0.0], self._on_device)))

    def begin_step(self, now: float) -> None:
        self._computing_since = now

    def is_slow(self, run: Progress) -> bool:
        return self.step_s > IN_STEP * run.pace_s > 0

    def end_step(self, now: float, on_device: Iterable[float] = ()) -> None:
        """`on_device` are the seconds of any steps that a GPU has finished since."""
        self._on_device.extend(on_device)
        if self._computing_since is not None:
            self._durations.append(now - self._computing_since)
        self._computing_since = None

    def falls_due(self, steps: int, closed: int, plans: dict[int, Plan]) -> int | None:
        """The round that is due after this step, if any. `plans` are of the open rounds."""
        if self._round <= closed:  # it closed before it was due here
            self._last_due, self._round = steps if self._round else steps - 1, closed + 1
        plan = plans.get(due := self._round)
        if plan is None or steps < self._last_due + plan.every:
            return None
        self._lands_at[due] = steps + plan.delay
        self._round, self._last_due = due + 1, steps
        return due

    def may_step(self, steps: int, closed: int) -> bool:
        self._lands_at = {number: at for number, at in self._lands_at.items() if number > closed}
        return all(steps < at for at in self._lands_at.values())

    def restart(self) -> None:
        """After a snapshot."""
        self._round, self._lands_at = 0, {}

    def answer_by(
        self, opened_at: float, steps_ahead: int, plan: Plan, run: Progress
    ) -> float | None:
        """When to answer a round by the clock. It opened `steps_ahead` before it falls due."""
        if not run.pace_s:
            return None
        due = opened_at + steps_ahead * run.pace_s - min(run.trip_s, plan.delay * run.pace_s)
        if not 0 < self.step_s <= IN_STEP * run.pace_s:
            return due
        if self._computing_since is None:
            return None
        return max(due, self._computing_since + _PAUSE_FACTOR * self.step_s + _PAUSE_S)
