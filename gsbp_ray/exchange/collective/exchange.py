"""The exchange between the replicas of one process group.

A round lands at the end of the step that its delay names, before that step's own round starts,
however early it arrived. So a run does not depend on the clock.
"""

import math
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import compress, count
from typing import Any

import torch
from torch import Tensor, nn

from gsbp_ray.compression.checks.agreement import require_same_weights
from gsbp_ray.compression.checks.deferred_check import DeferredCheck
from gsbp_ray.compression.checks.status import (
    EDITED,
    HEADER_BYTES,
    RATE,
    UNTRAINED_CHANGED,
    any_has,
    check_headers,
    fields_of,
    raise_flag,
    write_stop,
)
from gsbp_ray.compression.gsbp.drift import Drift, scales_from
from gsbp_ray.compression.gsbp.kernels.posterior import OCTAVE, log_rate
from gsbp_ray.compression.gsbp.method import Gsbp
from gsbp_ray.compression.gsbp.shared_state import rate_of_round
from gsbp_ray.compression.gsbp.update_rule import rates_of
from gsbp_ray.compression.method import WeightMethod
from gsbp_ray.compression.replica.edits import is_habit
from gsbp_ray.compression.replica.equalizing import on_any_rank
from gsbp_ray.compression.replica.parameters import Parameters
from gsbp_ray.compression.replica.replica import Replica
from gsbp_ray.compression.replica.sharding import local_part
from gsbp_ray.compression.replica.untrained import Untrained
from gsbp_ray.compression.rounds.exchange import Exchange
from gsbp_ray.compression.rounds.planner import Planner
from gsbp_ray.compression.rounds.round import Layout, Round
from gsbp_ray.compression.settings import ExchangeSettings
from gsbp_ray.errors import NonFiniteError
from gsbp_ray.exchange.collective.mean import exact_mean, show_mean
from gsbp_ray.exchange.collective.reviews import REPORT_BYTES, Reviews
from gsbp_ray.spec.decisions import Decision, RoundPlan
from gsbp_ray.transport.base import RoundLimits
from gsbp_ray.transport.links import Links


@dataclass
class _Heard:
    """What the rounds' headers have told, which a GPU's host reads a step late."""

    rank: int
    edited_rounds: set[int] = field(default_factory=set)  # by their steps
    untrained_changed_by: float = math.inf  # the step at which the first such round lands
    rate_factor: float = 1  # rank 0's learning rate over this replica's

    def read(self, step: int, lands_at: int, rows: list[list[int]]) -> None:
        headers = list(map(fields_of, rows))
        check_headers(step - 1, headers)
        if any_has(EDITED, headers):
            self.edited_rounds.add(step)
        if any_has(UNTRAINED_CHANGED, headers):
            self.untrained_changed_by = min(self.untrained_changed_by, lands_at)
        is_known = log_rate(0) not in (rates := [headers[0][RATE], headers[self.rank][RATE]])
        self.rate_factor = 2 ** ((rates[0] - rates[1]) / OCTAVE) if is_known else 1


class CollectiveExchange(Exchange):
    """All replicas start and land each round at the same step, which the method counts."""

    def __init__(
        self,
        model: nn.Module,
        parameters: Parameters,
        settings: ExchangeSettings,
        links: Links,
        method: WeightMethod,
    ) -> None:
        self.method, self.replica = method, Replica(model, parameters, method)
        self._model, self._links, self._timings = model, links, method.timings
        known = settings.known_decisions()
        if method.own_plan:
            known = [method.own_plan.from_step(1, "The ratio allows no more.")]
        self._planner = Planner(known, method.budget(), settings.every, settings.delay)
        limits = self._limits()
        self._link = links.open_round_link(limits)
        self._reviews = Reviews(self._planner, method, links, self._link, limits.row_bytes)
        self.in_flight: deque[Round] = deque()
        self._verdict = DeferredCheck()
        self._earlier_steps = 0  # those of another set of replicas, whose run this one continues
        self._last_start = 0
        self._peak_rate = max(map(self._rate, ("lr", "initial_lr", "max_lr")))
        self._heard, self._untrained = _Heard(links.exchange.rank), Untrained(model, parameters)
        self._has_heard_of_edit = False  # no round starts until the edited tensors are equal
        self._last_edit: int | None = None  # the run's step at which they last were made so
        self._saved_by = links.membership.rank  # the rank whose state this one has loaded
        self._configure(self._planner.plan_at(1))

    def agree(self) -> None:
        replica, method = self.replica, self.method
        edited = replica.edited()
        weights = method.shared if method.steps else replica.local.views
        require_same_weights(self._links.world, self._model, replica.parameters, weights)
        if method.steps:
            self._take_over_from_one_rank()
        else:
            replica.assign(replica.values(i, is_edited) for i, is_edited in enumerate(edited))
            self._equalize(replica.indices)

    def begin_step(self, steps: int) -> Sequence[float]:
        """All step at rank 0's rate, even if a schedule on a plateau has decided otherwise."""
        if (factor := self._heard.rate_factor) == 1:
            return ()
        assert self.method.setup.optimizer is not None
        return [factor * rate for rate in rates_of(self.method.setup.optimizer)]

    def end_step(self, steps: int) -> None:
        method, replica, step = self.method, self.replica, self.method.steps + 1
        replica.end_step()
        self._reviews.end_computing(self._earlier_steps + step)
        self._untrained.look(step)
        rate = self._rate("lr")
        self._peak_rate = max(self._peak_rate, rate)
        with self._noting_divergence():
            self._verdict.flush()  # or a GPU would start a round with a peer that has stopped
            self._land_due(step)
            if plan := self._plan_starting_at(step):
                if plan != self._plan:
                    self._land_due(math.inf)
                    self._configure(plan)
                if not self._has_heard_of_edit:
                    self._start(step, rate)
                    self._land_due(step)
            if self._reviews.is_due(self._earlier_steps + step) and self._await_round_of(step):
                self._reviews.hold(self._earlier_steps + step)
            drift = method.drift
            if drift and step >= drift.survey.due and self._await_round_of(step):
                self._survey(drift, step)
            if self._heard.untrained_changed_by < step and self._await_round_of(step):
                self._heard.untrained_changed_by = math.inf
                self._untrained.equalize_those_at_rest(self._links, step)
            self._answer_edit(self._earlier_steps + step)
        replica.edits.remember()
        self._reviews.begin_computing()

    def drain(self) -> None:
        self.replica.note_edits()
        with self._noting_divergence():
            self._land_due(math.inf)
            self._answer_edit(self._earlier_steps + self.method.steps)
        self.replica.edits.remember()

    def announce_stop(self) -> None:
        """It raises unless all replicas have stopped after the same step."""
        if self.replica.has_diverged:
            return
        steps, control = self.method.steps, self._links.control
        due, plan = next((s, p) for s in count(steps + 1) if (p := self._plan_starting_at(s)))
        layout = self.method.layout(plan, due, self._span(due, plan))
        if self._link.takes_short_rows:
            layout = layout._replace(row_bytes=1)
        with self._noting_divergence():
            self._await_in_flight()
            notice = Round.blank(layout, control.device, due)
            nothing = torch.zeros_like(notice.payload[0])
            write_stop(notice.sent, steps)
            notice.start(self._link, control, lambda *_: nothing)
            self._check(notice)
            self._verdict.flush()

    def show_mean(self, is_exact: bool) -> None:
        if self.replica.has_diverged:
            self.replica.show_estimate(own_share=0)
            return
        with self._noting_divergence():
            show_mean(self._links, self.method, self.replica, is_exact)

    def finish(self, steps: int) -> None:
        replica = self.replica
        replica.note_edits()
        if replica.has_diverged:
            replica.assign(self.method.shared)
            replica.edits.remember()
        else:
            self._cancel_in_flight()
            self._equalize(replica.indices)
            self._untrained.equalize_frozen(self._links, self.method.steps + 1)
        replica.holds_the_mean = True

    @contextmanager
    def showing_frozen_mean(self) -> Iterator[None]:
        own: dict[Tensor, Tensor] = {}
        try:
            if not self.replica.has_diverged:
                self._untrained.equalize_frozen(self._links, self.method.steps + 1, own)
            yield
        finally:
            for tensor, values in own.items():
                local_part(tensor).detach().copy_(values)
            self._untrained.overlook_writes()  # also those to the buffers, which come back too

    def decisions(self) -> list[Decision]:
        return [] if self.method.own_plan else self._planner.decisions

    def state_dict(self) -> dict[str, Any]:
        """A round in flight is saved as it arrived, and lands at its own step after a load."""
        method = self.method
        self._await_in_flight()
        rounds = {
            "earlier_steps": self._earlier_steps,
            "decisions": [decision.copy() for decision in self.decisions()],
            "plan": self._plan._asdict(),
            "last_start": self._last_start,
            "edited": sorted(self._heard.edited_rounds),
            "in_flight": [own.state_dict() for own in self.in_flight],
        }
        return {
            **method.tensors_to_save(),
            **self.replica.state_dict(),
            "rounds": rounds,
            "notes": method.notes(),
            "own_share": method.own_share(),
            "uses_gain": method.uses_gain,
            "peak_rate": self._peak_rate,
            "last_edit": self._last_edit,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = self.method.refit(state)
        method, rounds, device = self.method, state["rounds"], self._links.exchange.device
        self._await_in_flight()
        self.replica.load_state_dict(state)
        method.load_tensors(state)
        self.continue_run(state, rounds["earlier_steps"])
        if not method.own_plan:  # that of the last round, which the next may change
            self._configure(RoundPlan(**rounds["plan"]))
        self._saved_by, self._last_edit = state["identity"]["place"]["rank"], state["last_edit"]
        self._last_start, self._heard.edited_rounds = rounds["last_start"], set(rounds["edited"])
        self.in_flight = deque(Round.load(saved, device) for saved in rounds["in_flight"])
        if not method.load_notes(state, self.replica.local):
            self._cancel_in_flight()
            self.replica.edits.remember()

    def continue_run(self, mean: dict[str, Any], steps: int) -> int:
        self._peak_rate = mean.get("peak_rate", self._peak_rate)
        self.method.uses_gain, self._earlier_steps = mean.get("uses_gain", True), steps
        decisions = mean.get("rounds", {}).get("decisions", [])
        self._planner.continue_from(decisions, steps + self.method.steps)
        self._reviews.restart()
        self._configure(self._planner.plan_at(steps + self.method.steps + 1))
        return 0

    def take_over(self, earlier: "CollectiveExchange") -> None:
        """Go on with a run that trained fewer parameters, and has finished."""
        state = {"peak_rate": earlier._peak_rate, "uses_gain": earlier.method.uses_gain}
        steps = earlier._earlier_steps + earlier.method.steps
        self.continue_run(state | {"rounds": {"decisions": earlier.decisions()}}, steps)

    # When a round starts.

    def _span(self, step: int, plan: RoundPlan) -> int:
        return min(step - self._last_start, plan.every)

    def _plan_starting_at(self, step: int) -> RoundPlan | None:
        """None where no round starts. Periods count from the decision, or from the opening."""
        decision = self._planner.decision_at(self._earlier_steps + step)
        origin = max(decision["step"] - 1 - self._earlier_steps, self.method.has_opening_round)
        return None if (step - origin) % decision["every"] else RoundPlan.of(decision)

    def _configure(self, plan: RoundPlan) -> None:
        self._plan = plan
        self.method.configure(plan)

    def _limits(self) -> RoundLimits:
        plans, layout = self._planner.plans(), self.method.layout
        layouts = [layout(plan, 1 + plan.every, plan.every) for plan in plans]
        layouts += [layout(plans[0], 1, 1), Layout(1, REPORT_BYTES)]
        longest = HEADER_BYTES + max(each.row_bytes for each in layouts)
        return RoundLimits(longest, max(plan.in_flight for plan in plans), layouts[0].rows > 1)

    def _start(self, step: int, rate: float) -> None:
        method, channel, span = self.method, self._links.exchange, self._span(step, self._plan)
        delay = 0 if step == 1 and method.has_opening_round else self._plan.delay
        is_edited = self.replica.edits.is_any_noted if method.uses_gain else None
        with self._timings.of("start"):
            layout = method.layout(self._plan, step, span)
            started = Round.blank(layout, channel.device, step, span, delay)
            rate = rate_of_round(rate, self._peak_rate, span)
            method.encode(started, self.replica.local, rate, is_edited)
            if self._untrained.is_due(step):
                raise_flag(started.sent, UNTRAINED_CHANGED)
            started.start(self._link, channel, method.reduce)
        self.in_flight.append(started)
        self._last_start = step

    # When it lands.

    def _land_due(self, step: float) -> None:
        while self.in_flight and (oldest := self.in_flight[0]).lands_at <= step:
            with self._links.exchange.waiting.running():
                oldest.wait()
            with self._timings.of("land"):
                self._check(oldest)  # a failed one stays, so every later call raises too
                if self._is_after_an_edit(oldest.step):
                    self._has_heard_of_edit = True
                    self._cancel_in_flight()
                else:
                    self.method.land(self.in_flight.popleft(), self.replica.local)

    def _await_round_of(self, step: int) -> bool:
        """Whether one started in this step. If so, all replicas are known to have come this far."""
        if self._last_start != step or self._has_heard_of_edit:
            return False
        with self._links.exchange.waiting.running():
            self._await_in_flight()
        return True

    def _await_in_flight(self) -> None:
        for each in self.in_flight:
            self._check(each)
        self._verdict.flush()

    def _cancel_in_flight(self) -> None:
        """Nothing is lost, since a round takes from a residual only when it lands."""
        self._await_in_flight()
        while self.in_flight:
            self.method.cancel(self.in_flight.popleft())
        self._heard.edited_rounds.clear()

    def _check(self, arriving: Round) -> None:
        headers = arriving.wait().received.narrow(1, 0, HEADER_BYTES)
        self._verdict.submit(headers, partial(self._heard.read, arriving.step, arriving.lands_at))

    @contextmanager
    def _noting_divergence(self) -> Iterator[None]:
        try:
            yield
        except NonFiniteError:
            self.replica.has_diverged = True
            raise

    # Between the rounds.

    def _is_after_an_edit(self, step: int) -> bool:
        """At the same landing on all replicas, although a GPU's host reads headers a round late.

        The round that tells of it lands too, with zeros in place of the edit. That suits `gsbp`,
        but would reset the weights under a method with its own plan, whose host waits anyway.
        """
        if self.method.own_plan:
            self._verdict.flush()
            step += 1
        return any(edited < step for edited in self._heard.edited_rounds)

    def _answer_edit(self, step: int) -> None:
        if self._has_heard_of_edit:
            edited = on_any_rank(self._links.world, self.replica.edits.noted.tolist())
            self._equalize(compress(self.replica.indices, edited))
            self.method.uses_gain &= not is_habit(step, self._last_edit)
            self._last_edit, self._has_heard_of_edit = step, False
            self._configure(self._plan)

    def _equalize(self, indices: Iterable[int]) -> None:
        """Those tensors start again from the replicas' exact mean. Nothing is in flight."""
        replica, noted = self.replica, self.replica.edits.noted.tolist()
        with self._noting_divergence():
            edited = on_any_rank(self._links.world, noted)
            replica.restart(exact_mean(self._links, self.method, replica, list(indices), edited))

    def _survey(self, drift: Drift, step: int) -> None:
        assert isinstance(self.method, Gsbp)
        sample = drift.sample(self.replica.parameters.tensors, self.method.rule)
        control = self._links.control
        with self._links.exchange.waiting.running():
            if drift.survey.data_differ:
                mean: Tensor = control.all_reduce(sample.div_(control.world_size))
                drift.adopt(drift.survey.after_measuring(step, self._plan.ratio), scales_from(mean))
            else:
                drift.adopt(drift.survey.after_check(step, control.all_gather(sample)))

    def _take_over_from_one_rank(self) -> None:
        """Where all ranks have loaded the state that one of them saved, as under DDP."""
        replica, savers = self.replica, self._links.world.gather_json(self._saved_by)
        self._saved_by = self._links.membership.rank
        if savers != list(range(len(savers))):
            replica.note_edits()
            self._cancel_in_flight()
            if self.method.drift:
                self.method.drift.forget()
            replica.keep_estimate()

    def _rate(self, key: str) -> float:
        assert self.method.setup.optimizer is not None
        return max(rates_of(self.method.setup.optimizer, key))
