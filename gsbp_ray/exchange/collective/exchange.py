"""When a method on weights exchanges: the period, the delay, and the rounds in flight.

A round lands at the end of the step that its delay names, before that step's own round starts,
however early it arrived. So a run does not depend on the clock.
"""

from collections import deque
from collections.abc import Sequence
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor

from gsbp_ray.compression.checks.deferred_check import DeferredCheck
from gsbp_ray.compression.checks.status import (
    HEADER_BYTES,
    any_edited,
    check_headers,
    headers_of,
    write_edited,
    write_stop,
)
from gsbp_ray.compression.method import WeightMethod
from gsbp_ray.compression.rounds.round import Layout, Round
from gsbp_ray.compression.rounds.schedule import REPORT_BYTES, AutoSchedule, Schedule
from gsbp_ray.compression.settings import Settings
from gsbp_ray.spec.decisions import Decision, RoundPlan
from gsbp_ray.transport.base import RoundLimits
from gsbp_ray.transport.links import Links

Weights = Sequence[Tensor]


class Pipeline:
    def __init__(self, method: WeightMethod, settings: Settings, links: Links) -> None:
        self._method, self._links, self._timings = method, links, method.timings
        known = settings.known_decisions()
        if method.own_plan:
            known = [method.own_plan.from_step(1, "The ratio allows no more.")]
        self._schedule = Schedule(known) if known else AutoSchedule(method, settings)
        self._link = links.open_round_link(self._limits())
        self._in_flight: deque[Round] = deque()
        self._verdict = DeferredCheck()
        self.earlier_steps = 0  # those of another set of replicas, whose run this one continues
        self.landed = 0  # the rounds so far
        self._last_start = 0
        self._edited_rounds: set[int] = set()  # by their steps
        # A replica's script has edited its weights. No round starts until `resume`.
        self.is_interrupted = False
        self._configure(self._schedule.plan_at(1))

    @property
    def decisions(self) -> list[Decision]:
        return [] if self._method.own_plan else [d.copy() for d in self._schedule.decisions]

    def after_step(self, weights: Weights, rate: float, is_edited: Tensor | None) -> None:
        """Land what is due, and start a round if one is. `rate` is the step's learning rate."""
        step = self._method.steps + 1
        self._schedule.end_computing(step)
        self._land_due(step, weights)
        if plan := self._plan_starting_at(step):
            if plan != self.plan:
                self.drain(weights)
                self._configure(plan)
            if not self.is_interrupted:
                self._start(step, weights, rate, is_edited)
                self._land_due(step, weights)
            if self._schedule.wants_review(step) and self.await_round_of(step):
                self._schedule.review(self._link, self._links, step, self.earlier_steps)
        self._schedule.begin_computing()

    def await_round_of(self, step: int) -> bool:
        """Whether one started in this step. If so, all replicas are known to have come this far."""
        if self._last_start != step or self.is_interrupted:
            return False
        with self._links.exchange.waiting.running():
            self._await_in_flight()
        return True

    def drain(self, weights: Weights) -> None:
        """Land every round that is in flight."""
        while self._in_flight:
            self._land_oldest(weights)

    def announce_stop(self) -> None:
        """Answer the next round as a replica that has stopped. It raises unless all have."""
        self._await_in_flight()
        steps, control = self._method.steps, self._links.control
        due, plan = next((s, p) for s in count(steps + 1) if (p := self._plan_starting_at(s)))
        layout = self._method.layout(plan, due, self._span(due, plan))
        if self._link.takes_short_rows:
            layout = layout._replace(row_bytes=1)
        notice = Round.blank(layout, control.device, due)
        write_stop(notice.sent, steps)
        notice.start(self._link, control, lambda _, rows: torch.zeros_like(rows[0]))
        self._check(notice)
        self._verdict.flush()

    def state_dict(self) -> dict[str, Any]:
        """A round in flight is saved as it arrived, and lands at its own step after a load."""
        self._await_in_flight()
        return {
            "earlier_steps": self.earlier_steps,
            "decisions": self.decisions,
            "plan": self.plan._asdict(),
            "last_start": self._last_start,
            "edited": sorted(self._edited_rounds),
            "in_flight": [own.state_dict() for own in self._in_flight],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._await_in_flight()
        self.continue_run(state["decisions"], state["earlier_steps"])
        if not self._method.own_plan:  # that of the last round, which the next may change
            self._configure(RoundPlan(**state["plan"]))
        self._last_start, self._edited_rounds = state["last_start"], set(state["edited"])
        device = self._links.exchange.device
        self._in_flight = deque(Round.load(saved, device) for saved in state["in_flight"])

    def discard_in_flight(self) -> None:
        """Nothing is lost, since a round takes from a residual only when it lands."""
        self._await_in_flight()
        self._in_flight.clear()
        self._edited_rounds.clear()
        self._method.forget_rounds()

    def resume(self) -> None:
        """After an interruption, in which the method's rule may have changed."""
        self.is_interrupted = False
        self._configure(self.plan)

    def continue_run(self, decisions: list[Decision], earlier_steps: int) -> None:
        """Go on with a run in which another set of replicas has taken `earlier_steps`."""
        self.earlier_steps = earlier_steps
        self._schedule.continue_from(decisions, self._method.steps, earlier_steps)
        self._configure(self._schedule.plan_at(earlier_steps + self._method.steps + 1))

    def _opens(self, step: int) -> bool:
        return step == 1 and self._method.has_opening_round

    def _span(self, step: int, plan: RoundPlan) -> int:
        return min(step - self._last_start, plan.every)

    def _plan_starting_at(self, step: int) -> RoundPlan | None:
        """None where no round starts. Periods count from the decision, or from the opening."""
        decision = self._schedule.decision_at(self.earlier_steps + step)
        origin = max(decision["step"] - 1 - self.earlier_steps, self._method.has_opening_round)
        return None if (step - origin) % decision["every"] else RoundPlan.of(decision)

    def _configure(self, plan: RoundPlan) -> None:
        self.plan = plan
        self._method.configure(plan)

    def _limits(self) -> RoundLimits:
        """It refuses now a plan that a later step could not keep to."""
        plans, layout = self._schedule.plans(), self._method.layout
        layouts = [layout(plan, 1 + plan.every, plan.every) for plan in plans]
        layouts += [layout(plans[0], 1, 1), Layout(1, REPORT_BYTES)]
        longest = HEADER_BYTES + max(each.row_bytes for each in layouts)
        return RoundLimits(longest, max(plan.in_flight for plan in plans), layouts[0].rows > 1)

    def _start(self, step: int, weights: Weights, rate: float, is_edited: Tensor | None) -> None:
        method, channel, span = self._method, self._links.exchange, self._span(step, self.plan)
        delay = 0 if self._opens(step) else self.plan.delay
        with self._timings.of("start"):
            layout = method.layout(self.plan, step, span)
            started = Round.blank(layout, channel.device, step, span, delay)
            method.encode(started, weights, rate)
            if is_edited is not None:
                write_edited(started.sent, is_edited)
                started.payload.masked_fill_(is_edited, 0)
            started.start(self._link, channel, method.reduce)
        self._in_flight.append(started)
        self._last_start = step

    def _land_due(self, step: int, weights: Weights) -> None:
        while self._in_flight and self._in_flight[0].lands_at <= step:
            self._land_oldest(weights)

    def _land_oldest(self, weights: Weights) -> None:
        with self._links.exchange.waiting.running():
            self._in_flight[0].wait()
        with self._timings.of("land"):
            self._check(self._in_flight[0])  # a failed one stays, so every later call raises too
            if self._has_heard_of_edit(self._in_flight[0].step):
                self.is_interrupted = True
                self.discard_in_flight()
                return
            self._method.apply(self._in_flight.popleft(), weights)
        self.landed += 1

    def _has_heard_of_edit(self, step: int) -> bool:
        """At the same landing on all replicas, although a GPU's host reads headers a round late.

        The round that tells of it lands too, with zeros in place of the edit. That suits `gsbp`,
        but would reset the weights under a method with its own plan, whose host waits anyway.
        """
        if self._method.own_plan:
            self._verdict.flush()
            step += 1
        return any(edited < step for edited in self._edited_rounds)

    def _await_in_flight(self) -> None:
        for each in self._in_flight:
            self._check(each)
        self._verdict.flush()

    def _check(self, arriving: Round) -> None:
        headers = headers_of(arriving.wait().received)
        self._verdict.submit(headers, partial(_read_headers, arriving.step, self._edited_rounds))


def _read_headers(step: int, edited_rounds: set[int], headers: list[list[int]]) -> None:
    check_headers(step - 1, headers)
    if any_edited(headers):
        edited_rounds.add(step)
