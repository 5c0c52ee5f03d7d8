"""Keeps a site in step with a run that a hub holds. Its own workers average densely."""

import atexit
import dataclasses
import logging
import statistics
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from itertools import compress
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor, nn

from gsbp_ray.compression.gsbp.update_rule import overridden
from gsbp_ray.compression.method import Method, Setup
from gsbp_ray.compression.replica.checksums import checksums
from gsbp_ray.compression.replica.parameters import Parameters, total_distance
from gsbp_ray.compression.replica.saved_weights import SavedWeights, Writers
from gsbp_ray.compression.settings import Settings
from gsbp_ray.compression.stats import Stats
from gsbp_ray.compression.sync.base import Synchronizer, Update
from gsbp_ray.exchange.hub.client.access import HubAccess
from gsbp_ray.exchange.hub.client.description import choose_rule, describe_run
from gsbp_ray.exchange.hub.client.loaders import PLACE
from gsbp_ray.exchange.hub.client.participant import News, Participant, Site
from gsbp_ray.exchange.hub.client.relay import Bulletin, relay
from gsbp_ray.exchange.hub.client.replica import Replica
from gsbp_ray.exchange.hub.protocol import messages as m
from gsbp_ray.exchange.hub.protocol.join_code import JoinCode
from gsbp_ray.exchange.hub.protocol.link import error_of
from gsbp_ray.exchange.hub.protocol.messages import Parcel
from gsbp_ray.exchange.hub.state import rule_of
from gsbp_ray.spec.decisions import Decision
from gsbp_ray.transport.links import Links

logger = logging.getLogger(__name__)

# The first worker ends each wait after this long, so that the others' calls never time out.
_WAIT_S = 0.5


class SiteSynchronizer(Synchronizer):
    """The run's state is the hub's, so a site saves no more than a lone replica does."""

    is_site = True

    def __init__(
        self,
        model: nn.Module,
        parameters: Parameters,
        settings: Settings,
        links: Links,
        setup: Setup,
        hub: HubAccess,
    ) -> None:
        super().__init__(model, parameters, settings, links)
        assert setup.optimizer is not None
        self.method, self._optimizer = Method(setup), setup.optimizer
        self._hub, self._code = hub, JoinCode.parse(hub.code)
        self.ends_run = False  # by `finish`, even if another site leads
        # A job sizes its batch, and says so here.
        self.samples, self.has_full_batch = links.membership.workers, True
        self._participant: Participant | None = None
        self._lock: AbstractContextManager[Any] = nullcontext()
        self._refusal: m.Refusal | None = None
        self._has_stepped = self._is_stepping = self._has_left = self._is_alone = False
        self._shows_other_weights = self._is_finishing = False
        self._rates = self._own_rates()
        self._codec_s: deque[float] = deque([0.0], maxlen=9)
        self._counted = 0, 0

    def join(self) -> None:
        """Returns once the run has started, with its weights in the model. All workers call it."""
        hub, self.replica = self._hub, Replica(self._model, self.parameters)
        self._saved = SavedWeights(self._model, self.parameters, self._writers_of_global_weights)
        if self.links.membership.rank == 0:
            setup = describe_run(self._model, self.parameters, self.settings, self._optimizer)
            site = Site(
                partial(self._setup_for, replace(setup, facts={**hub.facts} | setup.facts)),
                lambda: checksums(self.parameters.weights()).tolist(),
                self._encode,
                self._report,
                hub.job,
            )
            device = self.parameters.device
            self._participant = Participant(self._code, site, device, hub.timeout_s)
            self._lock = self._participant.lock
            atexit.register(self._at_exit)
        with torch.no_grad():
            self._follow(lambda _: self.replica.has_started)
        if self.finished:
            logger.warning("The hub's run has ended: the model has its weights, and stays so.")

    @property
    def finished(self) -> bool:
        return self.replica.is_finished

    @property
    def step_s(self) -> float:
        """Without the waiting. Only the first worker knows it."""
        return self._participant.pacing.step_s if self._participant else 0

    @contextmanager
    def stepping(self, update: Update) -> Iterator[bool]:
        replica, parameters = self.replica, self.parameters
        has_other_weights = not self._has_stepped and self._settle_loaded_weights()
        if self.finished or self._has_left:
            replica.restore_final_buffers()
            yield False
            return
        with self.exchanging(), self._lock:
            self._saved.take_back()
            replica.edits.note()
            self._is_stepping = True
        # A site that is behind, by a late start or slow steps, has a schedule that is behind too.
        is_behind = self.steps < replica.progress.step
        self._rates = replica.progress.rates if is_behind else self._own_rates()
        rates = [
            {"lr": rate} if is_behind and group.get("lr") is not None else {}
            for group, rate in zip(self._optimizer.param_groups, self._rates, strict=True)
        ]
        rule = rule_of(replica.setup, replica.plan, replica.progress)
        with (
            overridden(self._optimizer.param_groups, rates),
            rule.local_step(self._optimizer, max(self.steps, replica.progress.step)),
            super().stepping(update) as has_gradients,
        ):
            yield has_gradients and not has_other_weights
        self.method.steps += 1
        with self.exchanging():
            with self._lock:
                parameters.refresh_views()  # some optimizers replace .data
                parameters.absorb_steps()
                replica.edits.remember()
                self._is_stepping = False
                if self._participant:
                    self._participant.pacing.end_step(time.monotonic())
            if replica.progress.amplifies:
                self._share_edit(self.steps)
            self._follow(lambda participant: participant.keep_pace(self.steps), then_steps=True)

    def skip_to(self, step: int) -> None:
        """Count on from this step, which the run has reached without this site."""
        self._spared_values += (step - self.steps) * self.method.setup.size
        self.steps = step

    def leave(self) -> None:
        """The run goes on without this site."""
        self._has_left = True
        atexit.unregister(self._at_exit)
        if self._participant:
            self._participant.leave()

    @contextmanager
    def shared_weights(self) -> Iterator[None]:
        if self._shows_other_weights:
            yield
            return
        with self._showing(own_share=0):
            self._shows_shared = True
            yield

    def decisions(self) -> list[Decision]:
        return [decision.copy() for decision in self.replica.decisions]

    def residual_norm(self) -> float:
        return total_distance(self.replica.shared, self.parameters.weights())

    def stats(self) -> Stats:
        """Dense training would send the hub all weights in each step."""
        return dataclasses.replace(
            super().stats(),
            dense_bytes=4 * (self.steps * self.method.setup.size - self._spared_values),
            other_bytes=self.links.control.bytes_sent,
            replicas=self.replica.progress.sites,
        )

    def continue_run(self, mean: dict[str, Any], steps: int) -> None:
        self.skip_to(max(mean["steps"], steps))

    def load_local_state(self, state: dict[str, Any]) -> None:
        with self._lock:
            super().load_local_state(state)

    def _announce_stop(self) -> None:
        """Nothing waits for another site."""

    def _keep_global_weights(self) -> None:
        if not self._has_stepped:
            self._settle_loaded_weights()
        if self.finished or self._has_left:
            return
        self._note_edits()
        self._is_finishing = True

        def ask_for_the_end(participant: Participant) -> bool:
            if not participant.has_said("finish"):
                participant.say("finish", Parcel(m.Finish(self.steps, self.ends_run)))
                participant.begin_step()  # which never ends, so it answers by the clock
            return False

        with torch.no_grad():
            self._follow(ask_for_the_end)

    def _showing_global_weights(self, local: dict[str, Any]) -> AbstractContextManager[None]:
        return self._showing(self.replica.own_share())

    @contextmanager
    def _showing(self, own_share: float) -> Iterator[None]:
        parameters = self.parameters
        with self._lock, torch.no_grad():
            self._saved.take_back()
            writers, own = self._writers(own_share), [view.clone() for view in parameters.views]
            for view, write in zip(parameters.views, writers, strict=True):
                if write:
                    write(view)
            self._shows_other_weights = True
        try:
            yield
        finally:
            with self._lock:
                parameters.refresh_views()
                torch._foreach_copy_(parameters.views, own)
                self._shows_other_weights = self._shows_shared = False

    def _writers_of_global_weights(self) -> Writers:
        return self._writers(self.replica.own_share())

    def _writers(self, own_share: float) -> Writers:
        """Only this site's own values are sure to obey an edit, so an edited tensor keeps them."""
        if self.finished or self._shows_other_weights:
            return [None] * len(self.parameters.names)
        with self._lock:
            self.parameters.refresh_views()
            edited = self.replica.edits.listed()
        write = partial(self.replica.write_estimate, own_share)
        return [None if each else partial(write, index) for index, each in enumerate(edited)]

    def _note_edits(self) -> None:
        with self._lock, torch.no_grad():
            self.parameters.refresh_views()
            self._saved.take_back()
            self.parameters.take_from_model(self.replica.edits.since_last_step().tolist())
            self.replica.edits.note()
            self.replica.edits.remember()

    def _settle_loaded_weights(self) -> bool:
        """They count only where the run has not begun. Returns whether they were replaced."""
        self._has_stepped = True
        self._note_edits()
        if self.finished or not self.replica.edits.noted.any():
            return False
        loaded = self.parameters.checksums()
        with self.exchanging():
            self._share_edit(0)
        return not torch.equal(loaded, self.parameters.checksums())

    def _share_edit(self, step: int) -> None:
        """The first site to make an edit makes it for all. Those that come later undo theirs."""
        replica = self.replica
        edited = list(compress(range(len(replica.shared)), replica.edits.noted.tolist()))

        def offer(participant: Participant) -> bool:
            if replica.progress.edited_at < step and not participant.has_said("edit"):
                participant.say("edit", Parcel(m.Edit(step), replica.pack(edited)))
            return replica.progress.edited_at >= step

        # Where only the first worker has edited, the others must still hear of it.
        if self.links.world.broadcast(replica.edits.noted.any().reshape(1).byte()):
            self._follow(offer)
        if edited and not self.finished:
            with self._lock, replica.changing():
                replica.return_to_global(edited)

    def _follow(self, may_go_on: Callable[[Participant], bool], then_steps: bool = False) -> None:
        """Apply the hub's news as it comes, until `may_go_on` says so or the run has ended."""
        while not self._refusal:
            participant = self._participant
            own = self._lead(participant, may_go_on, then_steps) if participant else None
            bulletin = own if own and self._is_alone else relay(self.links.world, own)
            if not participant:
                self._apply(bulletin.news)
            self.links.exchange.group_bytes += bulletin.round_bytes
            self.links.control.group_bytes += bulletin.other_bytes
            if bulletin.may_go_on:
                break
        if self._refusal or self.finished:
            self.leave()
        if self._refusal:
            raise error_of(self._refusal)

    def _lead(
        self, participant: Participant, may_go_on: Callable[[Participant], bool], then_steps: bool
    ) -> Bulletin:
        with participant.lock:
            started = time.perf_counter()
            self._apply(news := participant.take_news())
            if call := participant.call:
                self._answer_call(participant, call)
            is_done = self.finished or (not participant.is_ending and may_go_on(participant))
            if news:
                self._codec_s.append((time.perf_counter() - started) / len(news))
            if is_done and then_steps:
                participant.begin_step()
            if not (is_done or news):
                with self.links.exchange.waiting.running() if then_steps else nullcontext():
                    participant.lock.wait(_WAIT_S)
            earlier, self._counted = (
                self._counted,
                (participant.round_bytes, participant.other_bytes),
            )
        return Bulletin(news, is_done, self._counted[0] - earlier[0], self._counted[1] - earlier[1])

    def _answer_call(self, participant: Participant, call: m.Call) -> None:
        everything = range(len(self.parameters.names))
        # In the middle of a step, the script has not come to its clamp or its mask yet.
        noted = self.replica.edits.noted.tolist() if self._is_finishing else []
        edited = list(compress(everything, noted))
        participant.answer_call(
            Parcel(m.Weights(edited), self.replica.pack(everything, call.is_final))
        )

    def _apply(self, news: list[News]) -> None:
        with self.replica.changing() if news else nullcontext():
            for each in news:
                match message := each.message:
                    case m.Refusal():
                        self._refusal = self._refusal or message
                    case m.Admitted():
                        self.site = PLACE.site = message.site
                        PLACE.sites = message.sites
                    case _ if not self.finished:
                        self._check(message)
                        self.replica.apply(each)

    def _check(self, message: m.Message) -> None:
        participant = self._participant
        if participant and isinstance(message, m.Entry) and not self.replica.agrees_with(message):
            logger.warning("The global weights here are not the hub's, and are fetched anew.")
            participant.ask_for_snapshot()

    def _setup_for(self, setup: m.RunSetup, sites: int) -> m.RunSetup:
        return replace(setup, rule=choose_rule(sites, self.settings, self._optimizer))

    def _encode(self, plan: m.Plan, drawn: Tensor, is_due: bool) -> Tensor | None:
        replica = self.replica
        if not is_due:  # the script is running, and may have put other weights into the model
            if self._shows_other_weights or not self._has_stepped:
                return None
            edited = replica.edits.noted.tolist() if self._is_stepping else replica.edits.listed()
            if replica.progress.amplifies and any(edited):
                return None
        return replica.encode(plan, drawn)

    def _report(self) -> m.Report:
        return m.Report(
            self.steps,
            self._rates,
            self.samples,
            self.has_full_batch,
            codec_s=statistics.median(self._codec_s),
        )

    def _own_rates(self) -> list[float]:
        return [float(group.get("lr") or 0) for group in self._optimizer.param_groups]

    def _at_exit(self) -> None:
        """The end of the leading script ends the run, also without `finish()`."""
        has_failed = hasattr(sys, "last_value")
        if self._has_stepped and not has_failed and self.steps >= self.replica.progress.step:
            self._is_alone = True  # the process group may be gone
            self._keep_global_weights()
        self.leave()
