"""A site's exchange with the others, through the hub that holds their run."""

import atexit
import dataclasses
import logging
import statistics
import sys
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from itertools import count
from typing import Any
from weakref import WeakSet

from msgspec.structs import replace
from torch import Tensor, nn

from gsbp_ray.compression.checks.deferred_check import DeferredCheck
from gsbp_ray.compression.gsbp.method import Gsbp
from gsbp_ray.compression.gsbp.update_rule import MANY_REPLICAS, rates_of
from gsbp_ray.compression.method import Setup
from gsbp_ray.compression.replica.buffers import saved_buffers
from gsbp_ray.compression.replica.checksums import weight_checksums
from gsbp_ray.compression.replica.parameters import Parameters, row_widths
from gsbp_ray.compression.replica.replica import Replica
from gsbp_ray.compression.replica.shards import Shards
from gsbp_ray.compression.rounds.exchange import Exchange
from gsbp_ray.compression.settings import ExchangeSettings
from gsbp_ray.compression.stats import Stats
from gsbp_ray.errors import SetupError
from gsbp_ray.exchange.hub.client.access import HubAccess
from gsbp_ray.exchange.hub.client.description import choose_rule, describe_run
from gsbp_ray.exchange.hub.client.device_order import DeviceClock, OrderedLock
from gsbp_ray.exchange.hub.client.follower import Follower
from gsbp_ray.exchange.hub.client.loaders import PLACE
from gsbp_ray.exchange.hub.client.news import News
from gsbp_ray.exchange.hub.client.participant import Event, Participant, Reading, Revert
from gsbp_ray.exchange.hub.client.pieces import Pieces
from gsbp_ray.exchange.hub.client.relay import Relayed, relay
from gsbp_ray.exchange.hub.protocol import messages as m
from gsbp_ray.exchange.hub.protocol.link import error_of
from gsbp_ray.exchange.hub.protocol.messages import Parcel
from gsbp_ray.exchange.hub.state import OpenRound, name_weights, plan_of, weights_in
from gsbp_ray.script.job import Notes, ScriptJob
from gsbp_ray.spec.decisions import Decision
from gsbp_ray.spec.methods import parse_options
from gsbp_ray.transport.links import Links
from gsbp_ray.transport.tensor_files import joined, pack, unpack

logger = logging.getLogger(__name__)

# The first worker ends each wait after this long, so that the others' calls never time out.
_WAIT_S = 0.5
_joined: WeakSet["HubExchange"] = WeakSet()


class HubExchange(Exchange):
    """The first of a site's workers talks to the hub, and all apply what it hears.

    The run's state is the hub's, so a site saves no more than a lone replica does.
    """

    method: Gsbp

    def __init__(
        self,
        model: nn.Module,
        parameters: Parameters,
        settings: ExchangeSettings,
        links: Links,
        setup: Setup,
        access: HubAccess,
        shards: Shards | None = None,
    ) -> None:
        widths = row_widths(model, [*parameters.whole.values()])
        if shards:
            parameters = pieces = Pieces(parameters, widths)
            setup = dataclasses.replace(setup, shapes=pieces.shapes, widths=pieces.widths)
        assert setup.optimizer is not None
        self._model, self._settings, self._links, self._access = model, settings, links, access
        self._optimizer, self._on_host = setup.optimizer, links.open_host_channel()
        rules = [choose_rule(sites, settings, setup.optimizer) for sites in (1, MANY_REPLICAS)]
        options = parse_options(settings.name, settings.options)
        self.method = Gsbp(setup, options, settings.lowest_ratio, rules[0])
        self._lock, self._clock = OrderedLock(setup.device), DeviceClock(setup.device)
        self._follower = Follower(
            model,
            parameters,
            self.method,
            rules,
            self._lock,
            widths,
            shards.workers if shards else None,
        )
        self._holding, self._sharded = self._follower.holding, self._follower.sharded
        if self._sharded and self._sharded.blocks.has_split_blocks and rules[0].cooldown:
            raise SetupError(
                "SGD's shared momentum judges whole blocks, and this site's shards cut some. Pass "
                "shared_momentum=False at all sites, or share_state=True in place of fully_shard."
            )
        # For the thread, which cannot ask the other workers: by the id of each round.
        self._prepared: dict[int, tuple[OpenRound, Tensor]] = {}
        self._news, self._has_told_of_end = News(model), False
        self.steps_at_joining = 0
        self.ends_run = False  # by `finish`, even if another site leads
        # A job sizes its batch, and says so here.
        self.samples, self.has_full_batch = links.membership.workers, True
        self._participant: Participant | None = None
        self._refusal: m.Refusal | None = None
        self._has_stepped = self._has_left = self._is_finishing = False
        self._steps, self._rates = 0, rates_of(self._optimizer)
        self._edit_check, self._unshared_edit = DeferredCheck(), -1  # the step of one
        # The edited tensors as the script left them, and the run's step then.
        self._last_edits: Mapping[int, Tensor] = {}
        self._last_edits_step = 0
        self._codec_s: deque[float] = deque([0.0], maxlen=9)
        self._counted = 0, 0

    @property
    def replica(self) -> Replica:  # type: ignore[override]
        return self._follower.replica

    @property
    def _trained(self) -> set[Tensor]:
        return set(self.replica.parameters.whole.values())

    @property
    def progress(self) -> m.Progress:
        return self._follower.progress

    @property
    def finished(self) -> bool:
        return self._follower.is_finished

    @property
    def step_s(self) -> float:
        """Without the waiting. Only the first worker knows it."""
        return self._participant.pacing.step_s if self._participant else 0

    def join(self) -> None:
        """Returns once the run has started, with its weights in the model. All workers call it."""
        self.replica.adopt(
            {index: self.replica.local.views[index] for index in self.replica.indices}
        )
        self._describe(self.replica.parameters)
        # Each optimizer of a site has a run of its own at the hub.
        others = [each for each in _joined if self._trained.isdisjoint(each._trained)]
        taken = {each._place for each in others if each._access.code == self._access.code}
        self._place: int = next(place for place in count() if place not in taken)
        _joined.add(self)
        self._checksums = dict(zip(self._run.names, self._holding.checksums(), strict=True))
        if self._links.membership.rank == 0:
            if self._sharded:
                self._sharded.announce = self._pass_on
            sampler = self.method.shared_state.sampler
            self._participant = Participant(
                self._access, self._place, PLACE.token, self, sampler, self._lock
            )
            atexit.register(self._at_exit)
        self._follow(lambda _: self._follower.run is not None)
        self.steps_at_joining = self.progress.step
        if self.finished:
            self._tell_of_end()
        elif not self._place:
            PLACE.note_join(self._access)

    def leave(self) -> None:
        """The run goes on without this site."""
        if not (self._has_left or self._place):
            PLACE.note_leave()
        self._has_left = True
        _joined.discard(self)
        atexit.unregister(self._at_exit)
        if self._participant:
            self._participant.leave()

    def train(self, parameters: Parameters) -> None:
        """The script trains these from now on. The first site to add one adds it for all."""
        if self.finished or self._has_left:
            return
        self.replica.note_edits()
        self._describe(parameters)

        def has_grown(participant: Participant) -> bool:
            def missing() -> list[int]:
                known = set(participant.run.names)
                return [i for i, name in enumerate(parameters.names) if name not in known]

            if missing() and not participant.has_requested("growth"):
                body = pack(name_weights({index: parameters.views[index] for index in missing()}))
                parcel = Parcel(m.Grow(self._run), body)
                participant.request("growth", lambda: parcel, lambda: not missing())
            return not missing()

        self._follow(has_grown)
        with self._lock:
            self._follower.train(parameters)

    def begin_step(self, steps: int) -> Sequence[float] | None:
        self._steps = steps
        if not (self._has_stepped or self.finished) and steps < self.steps_at_joining:
            self._tell_of_late_start(steps)
        if not self._has_stepped and self._settle_loaded_weights():
            self._optimizer.zero_grad()  # they are those of other weights
        if self.finished or self._has_left:
            self._follower.restore_final_buffers()
            if self.finished:
                self._tell_of_end()
            return None
        if self._participant and self._participant.pacing.is_slow(self.progress):
            self._clock.wait()  # or an answer by the clock would queue behind the step
        # A site that is behind, by a late start or slow steps, has a schedule that is behind too.
        rates = self.progress.rates if steps < self.progress.step else []
        self._rates = rates or rates_of(self._optimizer)
        self.method.steps = max(steps, self.progress.step)
        return rates

    def end_step(self, steps: int) -> None:
        replica = self.replica
        with self._lock:
            self._steps, self._prepared = steps, {}
            replica.end_step()
            replica.edits.remember()
            if self._participant:
                self._participant.pacing.end_step(time.monotonic(), self._clock.end_step())
                leads = steps >= self.progress.step
                for parcel in self._news.after_step(replica.parameters.source.tensors, leads):
                    self._participant.tell(parcel)
        if self.progress.uses_gain:
            is_edited = self._holding.on_any_worker(replica.edits.is_any_noted)
            if self._participant:
                self._edit_check.submit(is_edited, partial(self._note_edit, steps))

        def may_step(participant: Participant) -> bool:
            self._offer_sample(participant)
            return self._has_settled_edit(participant) and participant.keep_pace(steps)

        self._follow(may_step, then_steps=True)

    def show_mean(self, is_exact: bool) -> None:
        """Nothing waits for another site, so until the end this is an estimate."""
        if not self.finished:
            with self._lock:
                self.replica.show_estimate(self.method.own_share())

    def finish(self, steps: int) -> None:
        self._steps = steps
        if not self._has_stepped:
            self._settle_loaded_weights()
        if self.finished or self._has_left:
            return
        self.replica.note_edits()
        self._is_finishing = True
        if self._participant:
            self._keep_last_edits()

        def ask_for_the_end(participant: Participant) -> bool:
            if not participant.has_requested("finish"):
                parcel = Parcel(m.Finish(steps, self.ends_run))
                participant.request("finish", lambda: parcel, lambda: False)
                participant.begin_step()  # which never ends, so it answers by the clock
            return False

        self._follow(ask_for_the_end)
        self._last_edits = {}

    def decisions(self) -> list[Decision]:
        return self._follower.decisions

    def totals(self, counted: Stats, values: int) -> Stats:
        """Dense training would send the hub all weights in each step."""
        other_bytes, sites = self._links.control.bytes_sent, self.progress.sites
        return dataclasses.replace(
            counted, dense_bytes=4 * values, other_bytes=other_bytes, replicas=sites
        )

    def state_dict(self) -> dict[str, Any]:
        return {"exchanges": self._steps, "method": {}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._steps = state["steps"]

    def continue_run(self, mean: dict[str, Any], steps: int) -> int:
        return max(mean["steps"], steps)

    # What the participant asks of its site.

    def describe(self, sites: int) -> m.RunDescription:
        rule = choose_rule(sites, self._settings, self._optimizer)
        return replace(self._run, rule=dataclasses.asdict(rule))

    def checksums(self) -> dict[str, int]:
        return self._checksums

    def encode(self, opened: OpenRound, is_due: bool) -> Tensor | None:
        replica = self.replica
        if not is_due:  # the script is running, and may have put other weights into the model
            if self._sharded:
                return self._prepared.pop(id(opened), (None, None))[1]
            if replica.may_show_other_weights or not self._has_stepped:
                return None
            if self.progress.uses_gain and not replica.is_stepping and any(replica.edits.listed()):
                return None
        return self._encode(opened)

    def _encode(self, opened: OpenRound) -> Tensor:
        (plan, draw), rule = opened, self.method.shared_state.rule
        assert draw.checksum is not None
        settings = rule.bits_at(plan_of(plan)), self.progress.uses_gain
        return self._holding.encode(*settings, drawn=draw.blocks, checksum=draw.checksum)

    def _prepare_answers(self, participant: Participant) -> None:
        """A sharded site that will be late for its open rounds encodes them now."""
        if self._is_finishing or (self._has_stepped and participant.pacing.is_slow(self.progress)):
            for opened in participant.unanswered():
                if id(opened) not in self._prepared:
                    self._prepared[id(opened)] = opened, self._encode(opened)

    def report(self) -> m.Report:
        codec_s = statistics.median(self._codec_s)
        return m.Report(
            self._steps, self._rates, self.samples, self.has_full_batch, codec_s=codec_s
        )

    # What it offers beside the rounds.

    def _describe(self, parameters: Parameters) -> None:
        run = describe_run(self._model, parameters, self._settings, self._optimizer)
        self._run: m.RunDescription = replace(run, facts={**self._access.facts} | run.facts)

    def _settle_loaded_weights(self) -> bool:
        """They count only where the run has not begun. Returns whether the weights have changed."""
        self._has_stepped = True
        if self.finished:
            return False
        self._require_same_untrained_weights()
        self.replica.note_edits()
        on_any_worker = self._holding.on_any_worker
        self._note_edit(0, on_any_worker(self.replica.edits.is_any_noted).tolist())
        loaded = weight_checksums(views := self.replica.local.views)
        self._follow(self._has_settled_edit)
        return bool(on_any_worker((loaded != weight_checksums(views)).any()[None]))

    def _require_same_untrained_weights(self) -> None:
        """Only now is it known which of those another optimizer of this site exchanges."""
        assert self._follower.run
        exchanged = {tensor for each in _joined for tensor in each._trained}
        left = {name for name, tensor in self._model.named_parameters() if tensor not in exchanged}
        ours, theirs = (
            m.lines_by_name(run, m.UNTRAINED) for run in (self._run, self._follower.run)
        )
        for name in left & ours.keys() & theirs.keys():
            if ours[name] != theirs[name]:
                self.leave()
                raise SetupError(
                    f"the sites have different {m.UNTRAINED}: the run has {theirs[name]}, and this "
                    f"site has {ours[name]}"
                )

    def _note_edit(self, step: int, is_noted: list[bool]) -> None:
        if is_noted[0] and self._unshared_edit < 0:
            self._unshared_edit = step

    def _has_settled_edit(self, participant: Participant) -> bool:
        """The first site to make an edit makes it for all. Those that come later undo theirs."""
        if (step := self._unshared_edit) < 0:
            return True
        if edited := self._holding.edited():
            if self.progress.edited_at >= step:
                participant.add_event(Revert(edited))
            elif not participant.has_requested("edit"):
                parcel = Parcel(m.Edit(step), pack(name_weights(self._holding.weights(edited))))
                participant.request(
                    "edit", lambda: parcel, lambda: participant.progress.edited_at >= step
                )
            return False
        self._unshared_edit = -1
        return True

    def _offer_sample(self, participant: Participant) -> None:
        drift = self.method.drift
        if drift and drift.has_sample and not participant.has_requested("sample"):
            due = drift.survey.due
            parcel = Parcel(m.Sample(due), pack({"sample": self._holding.sample()}))
            participant.request(
                "sample", lambda: parcel, lambda: participant.progress.survey[0] != due
            )

    def _keep_last_edits(self) -> None:
        """Rounds still land while the site waits for the end, and no clamp follows them."""
        with self._lock:
            copies = pack(name_weights(self._holding.weights(self._holding.edited())))
        self._last_edits = weights_in(unpack(copies))
        self._last_edits_step = max(self._steps, self.progress.step)

    def _answer_call(self, participant: Participant, call: m.Call) -> None:
        holding = self._holding
        edits = self._last_edits if self.progress.step <= self._last_edits_step else {}
        asked = sorted(set(range(len(self.replica.parameters.whole))) - {*call.known})
        tensors = name_weights(joined(holding.weights(asked), edits), saved_buffers(self._model))
        if call.with_untrained:
            frozen = self._news.frozen(self._trained, call.is_final, holding.frozen)
            tensors = joined(tensors, frozen)
        participant.answer_call(Parcel(m.Weights([*edits]), pack(tensors)))

    # What it hears.

    def _follow(self, may_go_on: Callable[[Participant], bool], then_steps: bool = False) -> None:
        """Apply the hub's events as they come, until `may_go_on` says so or the run has ended."""
        links, participant = self._links, self._participant
        may_leave = bool(self._refusal)
        while not may_leave:
            own = self._lead(participant, may_go_on, then_steps) if participant else None
            relayed = self._relay(own)
            if not participant:
                self._apply(relayed.events)
            links.exchange.group_bytes += relayed.round_bytes
            links.control.group_bytes += relayed.other_bytes
            may_leave = relayed.may_go_on
        if self._refusal or self.finished:
            self.leave()
        if self._refusal:
            raise error_of(self._refusal)

    def _lead(
        self, participant: Participant, may_go_on: Callable[[Participant], bool], then_steps: bool
    ) -> Relayed:
        with self._lock:
            started = time.perf_counter()
            events = participant.take_events()
            # Shards come first, since the workers may next have to read together.
            self._apply(self._pass_on(events) if self._sharded and events else events)
            is_over = self.finished or bool(self._refusal)
            if (call := participant.call) and not is_over:
                self._answer_call(participant, call)
            is_done = is_over or (not participant.is_ending and may_go_on(participant))
            if self._sharded and not is_over and (is_done or self._is_finishing):
                self._prepare_answers(participant)
            if events:
                self._codec_s.append((time.perf_counter() - started) / len(events))
            if is_done and then_steps:
                participant.begin_step()
                self._clock.begin_step()
            if not (is_done or events or participant.events):
                with self._links.exchange.waiting.running() if then_steps else nullcontext():
                    self._lock.wait(_WAIT_S)
            earlier, now = self._counted, (participant.round_bytes, participant.other_bytes)
            self._counted = now
        untold = [] if self._sharded else events
        return Relayed(untold, is_done, now[0] - earlier[0], now[1] - earlier[1])

    def _relay(self, own: Relayed | None) -> Relayed:
        return relay(
            self._on_host, self._links.world, own, self._sharded.keep if self._sharded else None
        )

    def _pass_on(self, events: list[Event]) -> list[Event]:
        """At once. Returns them as this worker is to apply them."""
        assert self._sharded
        return self._relay(Relayed([*map(self._sharded.by_tensors, events)])).events

    def _apply(self, events: list[Event]) -> None:
        for event in events:
            if isinstance(message := event.message, m.Refusal):
                self._refusal = self._refusal or message
            elif not self.finished:
                if isinstance(message, m.Admitted) and not self._place:
                    PLACE.site, PLACE.sites = message.site, message.sites
                if isinstance(message, m.Entry):
                    self._check(message)
                self._follower.apply(event)
        if not all(isinstance(event.message, Reading) for event in events):
            self._prepared = {}
            self.replica.edits.remember()

    def _check(self, entry: m.Entry) -> None:
        """Whether the shared weights are those that the hub had before this entry."""
        if entry.checksum is None or not (self._participant or self._sharded):
            return
        if entry.checksum != self._holding.shared_checksum() and (participant := self._participant):
            logger.warning("The shared weights here are not the hub's, and are fetched anew.")
            participant.ask_for_snapshot()

    def _tell_of_late_start(self, steps: int) -> None:
        if self._participant:
            logger.warning(
                f"The hub's run is at step {self.steps_at_joining}, and this script counts from "
                f"{steps}. It steps at the run's rate, and moves the run on only once it leads."
            )

    def _tell_of_end(self) -> None:
        if not self._has_told_of_end and self._participant:
            logger.warning(
                f"The hub's run has ended at step {self.progress.step}. The model has its final "
                "weights, and steps do nothing any more: stop once optimizer.finished is true."
            )
        self._has_told_of_end = True

    def _at_exit(self) -> None:
        """Only finishing ends a run. Whoever has started the script may do that in its place."""
        assert self._participant
        if self._has_stepped and (folder := ScriptJob.current().notes_folder):
            Notes(folder).note_leaving(self._place, self._steps)
        if (
            self._has_stepped
            and self._steps >= self.progress.step
            and not hasattr(sys, "last_value")
        ):
            with self._lock:
                for parcel in self._news.buffers():
                    self._participant.tell(parcel)
        self.leave()
