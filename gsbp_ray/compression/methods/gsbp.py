"""GSBP, our variant: local steps, with a synchronous exchange of the blocks that were drawn."""

import dataclasses
from collections import deque
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gsbp_ray.collective.channel import Channel
from gsbp_ray.collective.links import Links
from gsbp_ray.compression.agreement import digest
from gsbp_ray.compression.auto_ratio import Setting
from gsbp_ray.compression.background import BackgroundThread
from gsbp_ray.compression.block_exchange import BlockExchange
from gsbp_ray.compression.budget import Budget
from gsbp_ray.compression.in_flight import InFlight
from gsbp_ray.compression.method import HasProgress, Setup, WeightMethod
from gsbp_ray.compression.parameters import to_host
from gsbp_ray.compression.roll_call import STATUS, RollCall, Status, headers_of
from gsbp_ray.compression.schedule import AutoSchedule, Schedule
from gsbp_ray.compression.settings import Settings
from gsbp_ray.compression.update_rule import UpdateRule
from gsbp_ray.compression.weight_edits import warn_of_edit
from gsbp_ray.spec.methods import MAX_RATIO, GsbpOptions


class Gsbp(WeightMethod, HasProgress):
    """The residual is the distance from the global weights to the local ones.

    With a delay of d, the exchange of step t lands at the end of step t + d, before that step's
    draw, however early it arrived. So a run does not depend on the clock.
    """

    def __init__(
        self, setup: Setup, options: GsbpOptions, settings: Settings, links: Links
    ) -> None:
        super().__init__(setup)
        self._options, self._control = options, links.control
        self.exchange = BlockExchange(setup, options)
        self._earlier_steps = 0  # those of another set of replicas, whose run this one continues
        self._known_decisions, self._delay = settings.known_decisions(), settings.delay
        lowest = min((entry["ratio"] for entry in self._known_decisions or []), default=MAX_RATIO)
        self.rule = UpdateRule.choose(self.channel.world_size, setup.optimizer, options, lowest)
        self._make_schedule()
        longest_delay = max(setting.delay for setting in self.schedule.settings())
        self._threads = [BackgroundThread(links.open_channel()) for _ in range(longest_delay)]
        self._roll_call = RollCall(self.channel)
        self._in_flight: deque[InFlight] = deque()
        self._loaded: Tensor | None = None

    @property
    def residual_gain(self) -> float:
        return self.rule.residual_gain

    def around_optimizer_step(self) -> AbstractContextManager[None]:
        assert self.setup.optimizer is not None
        return self.exchange.rule.local_step(self.setup.optimizer)

    def note_load(self, weights: Sequence[Tensor]) -> None:
        if self.rule.outer_momentum:
            self._loaded = torch.cat(list(weights))
        else:
            warn_of_edit(self.residual_gain)

    def synchronize(self, weights: Sequence[Tensor], learning_rate: float) -> None:
        if self.steps == 0:
            self.exchange.seed_energies(self.shared, weights, learning_rate, self._roll_call)
            return
        if self._auto:
            self._auto.before_exchange(self.steps + 1)
        if self._in_flight and len(self._in_flight) == self.setting.delay:
            self._land_oldest(weights)
        if (setting := self.schedule.setting_at(self._step_number)) != self.setting:
            self.drain(weights)
            self._configure(setting)
        self._launch(weights, learning_rate)
        if not setting.delay:
            self._land_oldest(weights)
        if self._auto:
            self._auto.after_exchange()

    def drain(self, weights: Sequence[Tensor]) -> None:
        while self._in_flight:
            self._land_oldest(weights)

    def decline(self, channel: Channel) -> None:
        self._await_in_flight()
        for roll_call in self._roll_call, *(thread.roll_call for thread in self._threads):
            roll_call.flush()
        if self.steps == 0:
            RollCall(channel).decline_payload(0, self.steps)
            return
        setting = self.schedule.setting_at(self._step_number)
        row_bytes = self._budget.row_bytes(setting)
        if setting.delay:
            thread = self._threads[self.steps % setting.delay]
            channel.group_bytes += thread.decline(row_bytes, self.steps)
        else:
            RollCall(channel).decline_payload(row_bytes, self.steps)

    def global_weights(self, channel: Channel, weights: Sequence[Tensor]) -> Sequence[Tensor]:
        """What is in flight lands for this view only, so that evaluating does not change a run."""
        if not self._in_flight:
            return self.shared
        before = {name: to_host(tensor) for name, tensor in self.state.items()}
        for exchange in self._in_flight:
            self._land(exchange, weights)
        torch._foreach_copy_(list(weights), self.shared)
        for name, tensor in self.state.items():
            tensor.copy_(before[name])
        return weights

    def progress(self) -> dict[str, Any]:
        """An exchange in flight is saved as it arrived, and lands at its own step after a load."""
        self._await_in_flight()
        return {
            "rule": dataclasses.asdict(self.rule),
            "earlier_steps": self._earlier_steps,
            "decisions": [dict(decision) for decision in self.schedule.decisions],
            "setting": list(self.setting),
            "in_flight": [exchange.state_dict() for exchange in self._in_flight],
        }

    def load_progress(self, progress: dict[str, Any]) -> None:
        self._await_in_flight()
        self.rule, self._earlier_steps = UpdateRule(**progress["rule"]), progress["earlier_steps"]
        self._make_schedule(progress["decisions"])
        if progress["setting"]:  # that of the last step, which the next may be about to change
            self._configure(Setting(*progress["setting"]))
        device = self.setup.device
        self._in_flight = deque(InFlight.load(saved, device) for saved in progress["in_flight"])

    def continue_run(self, progress: dict[str, Any], steps: int) -> None:
        if progress and not progress["rule"]["outer_momentum"]:  # so it goes on without
            options = dataclasses.replace(self._options, shared_momentum=False)
            self.rule = UpdateRule.choose(self.channel.world_size, self.setup.optimizer, options)
        self._earlier_steps = steps
        self._make_schedule(progress.get("decisions"))

    @property
    def _step_number(self) -> int:
        """That of the step in progress, or else of the next, as decisions count them."""
        return self._earlier_steps + self.steps + 1

    def _make_schedule(self, so_far: list[Any] | None = None) -> None:
        self._budget = Budget(self.setup, self.exchange.blocks.count, self.rule)
        self._auto: AutoSchedule | None = None
        if self._known_decisions:
            self.schedule = Schedule(self._known_decisions)
            for setting in self.schedule.settings():
                self._budget.share(setting)  # refuses now what a later step could not reach
        else:
            self._auto = AutoSchedule(self._budget.loads(self._delay), self.exchange.timings)
            self._auto.continue_from(so_far or [], self._step_number)
            self.schedule = self._auto
        self._configure(self.schedule.setting_at(self._step_number))

    def _configure(self, setting: Setting) -> None:
        self.setting = setting
        self.exchange.configure(self.rule.at(*setting), self._budget.share(setting), setting.delay)
        self.state = {"global_weights": self.state["global_weights"], **self.exchange.state}

    def _launch(self, weights: Sequence[Tensor], learning_rate: float) -> None:
        status = Status.STEPPING if self._loaded is None else Status.LOADED
        message = self.exchange.encode(self.shared, weights, self.steps, learning_rate, status)
        exchange, self._loaded = InFlight(message, loaded=self._loaded), None
        report = self._auto.take_report(self.steps + 1) if self._auto else None
        communicate = partial(self._communicate, exchange, report)
        if delay := self.setting.delay:
            exchange.wait = self._threads[self.steps % delay].start(communicate)
            # Counted here, so that the totals do not depend on how far the thread has come.
            self.channel.group_bytes += self.exchange.group_bytes
            if report is not None:
                self.channel.group_bytes += AutoSchedule.report_bytes(self.channel.world_size)
        else:
            communicate(self._roll_call)
        self._in_flight.append(exchange)

    def _communicate(
        self, exchange: InFlight, report: dict[str, float] | None, roll_call: RollCall
    ) -> None:
        self.exchange.communicate(exchange.message, roll_call)
        if self._auto and report is not None:
            exchange.reports = self._auto.gather_reports(report, self.setting, roll_call.channel)

    def _await_in_flight(self) -> None:
        for exchange in self._in_flight:
            exchange.wait()

    def _land_oldest(self, weights: Sequence[Tensor]) -> None:
        exchange = self._in_flight[0]
        with self.channel.waiting.running():
            exchange.wait()  # a failed one stays, so every later call raises its error too
        self._land(self._in_flight.popleft(), weights)
        if self._auto and exchange.reports is not None:
            # From the next step on: a replica that stops before it knows how to answer that one.
            self._auto.review(exchange.reports, self._step_number + 1)

    def _land(self, exchange: InFlight, weights: Sequence[Tensor]) -> None:
        if exchange.loaded is not None and self._all_loaded_the_same(exchange):
            # The jump is no update, and the outer momentum would carry it several times as far.
            self.state["global_weights"].copy_(exchange.loaded)
            self.exchange.velocity.zero_()
            for other in exchange, *self._in_flight:
                # Its residuals were taken against the former global weights.
                other.obsolete |= other.message.step >= exchange.message.step
        if exchange.obsolete:
            self.exchange.learn(exchange.message)
        else:
            self.exchange.land(exchange.message, self.shared, weights)

    def _all_loaded_the_same(self, exchange: InFlight) -> bool:
        assert exchange.loaded is not None
        statuses = headers_of(exchange.message.received)[:, STATUS].tolist()
        # Only where all have loaded do all come here, to take part in the gather.
        if set(statuses) == {Status.LOADED}:
            digests = self._control.gather_json(digest([exchange.loaded]))
            if len(set(digests)) == 1:
                return True
        warn_of_edit(self.residual_gain)
        return False
