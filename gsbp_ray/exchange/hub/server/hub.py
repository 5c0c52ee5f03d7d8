"""What a hub does on each message. It is told the time, and sends through a function."""

import logging
import math
import statistics
import zlib
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from gsbp_ray.compression.checks.status import CHECKSUM, HEADER_BYTES, fields_of
from gsbp_ray.compression.gsbp.kernels import wire
from gsbp_ray.compression.gsbp.method import records_in
from gsbp_ray.errors import SetupError
from gsbp_ray.exchange.hub.protocol import messages as m
from gsbp_ray.exchange.hub.protocol.messages import Parcel
from gsbp_ray.exchange.hub.protocol.wire import MAX_MESSAGE_BYTES, own_version
from gsbp_ray.exchange.hub.server import membership
from gsbp_ray.exchange.hub.server.admission import Chase, require_same
from gsbp_ray.exchange.hub.server.ledger import Ledger
from gsbp_ray.exchange.hub.server.membership import Poll
from gsbp_ray.exchange.hub.server.plans import RoundPlans
from gsbp_ray.exchange.hub.server.pretrained import Pretrained
from gsbp_ray.exchange.hub.server.rounds import Contribution, Rounds, read_weights
from gsbp_ray.exchange.hub.server.shares import Shares
from gsbp_ray.exchange.hub.server.sites import Site, Sites
from gsbp_ray.exchange.hub.state import (
    Tensors,
    as_tensor,
    most_bytes,
    plan_of,
    sizes_of,
    weights_in,
)
from gsbp_ray.records.file_bytes import Content
from gsbp_ray.runs.store.hub_folder import HubFolder, HubStatus, SiteState
from gsbp_ray.spec.sites import MAX_SITES, REMOVED
from gsbp_ray.transport.tensor_files import unpack

logger = logging.getLogger(__name__)

# A site is sent at most so many entries beyond the last that it has confirmed.
WINDOW = 32
PROBE_EVERY_S = 0.1
# After a restart, the sites that were there get so long to come back for their numbers and shares.
RETURNING_S = 1.5
_LEAST_PACKING_RATE = 5e7  # in bytes a second
_ENDED = (
    "The run in this folder has ended. Until the hub is stopped, sites that missed the end can "
    "fetch the final weights. To train on, pass --continue, and for a new run another --home."
)

# Returns False if that connection has closed.
Send = Callable[[bytes, Parcel], bool]


class Hub:
    """The hub of one run: its sites' coming and going, and the order of its entries."""

    def __init__(
        self,
        folder: HubFolder,
        least_sites: int,
        grace_s: float,
        send: Send,
        reopens: bool = False,
        pretrained: Pretrained | None = None,
    ) -> None:
        """A hub that `reopens` continues even a run that has ended."""
        self._folder, self._send, self._pretrained = folder, send, pretrained or Pretrained()
        self._least_sites, self._grace_s = least_sites, grace_s
        self._sites, self._shares = Sites(folder), Shares(folder, least_sites)
        self._returning_until: float | None = None
        self._newcomers: dict[bytes, tuple[m.Join, str | None]] = {}
        self._end: m.End | None = None
        self._by_peer: dict[bytes, Site] = {}
        self._polls: defaultdict[int, Poll[Contribution]] = defaultdict(Poll)
        self._ending: Poll[tuple[Tensors, list[int]]] | None = None
        self._finishing: dict[int, m.Finish] = {}  # by incarnation
        self._founder: Site | None = None
        self._job: str | None = None
        self._now = self._probed_at = 0.0
        self._ended_at: float | None = None  # if that was in this process
        self._has_just_ended = False
        self._run: m.RunDescription | None = None
        self._ledger: Ledger | None = None
        if ledger := Ledger.open(folder):
            self._begin(ledger)
            ledger.has_ended &= not reopens
            logger.info(
                _ENDED
                if ledger.has_ended
                else f"Continuing the run from step {ledger.progress.step}."
            )

    def knows(self, peer: bytes) -> bool:
        return peer in self._by_peer

    def most_bytes(self, peer: bytes) -> int:
        return self._most_bytes if peer in self._by_peer else MAX_MESSAGE_BYTES

    def note_progress(self, peer: bytes, now: float) -> None:
        if site := self._by_peer.get(peer):
            site.heard_at = now

    def hear(self, peer: bytes, parcel: Parcel, now: float, address: str | None = None) -> None:
        """Raises `ValueError` for a message that does not fit the run."""
        self._now, message = now, parcel.message
        if isinstance(message, m.Hello):
            self._greet(peer, message)
        elif isinstance(message, m.Ping):
            self._send(peer, Parcel(m.Ping(), bytes(message.reply_bytes)))
        elif isinstance(message, m.Join):
            if self._awaits_returns() and not self._sites.with_token(message.token):
                self._newcomers[peer] = message, address
            else:
                self._admit(peer, message, address)
        elif isinstance(message, m.Holds):
            self._shares.ask(peer, message, now)
        elif isinstance(message, m.End):
            ledger, is_last = self._ledger, not self._sites.connected()
            if ledger and (message.is_for_all or is_last or message.steps >= ledger.progress.step):
                self._end = message
        elif site := self._by_peer.get(peer):
            self._hear_site(site, *parcel)

    def turn_away(self, peer: bytes, reason: str) -> None:
        if site := self._by_peer.get(peer):
            self._refuse(site, m.Refusal("exchange", reason))
        else:
            logger.warning(f"Refused a site: {reason}")
            self._send(peer, Parcel(m.Refusal("setup", reason)))

    def remove(self, number: int) -> None:
        if site := self._sites.latest().get(number):
            self._refuse(site, m.Refusal("setup", REMOVED))

    def advance(self, now: float) -> None:
        """Close what can be closed. Call it when all that has come is heard, and now and then."""
        self._now = now
        if self._has_just_ended:  # only now, since a large model's mean takes long
            self._ended_at, self._has_just_ended = now, False
        if now - self._probed_at > PROBE_EVERY_S:
            self._probe()
        if not self._awaits_returns():
            self._answer_newcomers()
        if not self._ledger:
            self._call_founder()
        elif self._ending:
            self._try_to_end(self._ending)
        elif not self.has_ended:
            while self._try_to_close(self._ledger):
                self._publish(self._rounds.surveys.conclude(self._sites.members()))
            members = self._sites.members().values()
            finishing = [
                self._finishing[s.incarnation] for s in members if s.incarnation in self._finishing
            ]
            leads = any(f.is_for_all or f.steps >= self._ledger.progress.step for f in finishing)
            if self._end or (finishing and (leads or len(finishing) == len(members))):
                self._ending = Poll(due_at=now)
                leader = max(members, key=lambda site: site.report.steps, default=None)
                for site in list(members):
                    self._tell(site, m.Call(is_final=True, with_untrained=site is leader))

    @property
    def has_ended(self) -> bool:
        return self._ledger is not None and self._ledger.has_ended

    def is_done(self) -> bool:
        """The run has just ended, and every site that still answers has its last weights."""
        if (ended_at := self._ended_at) is None:
            return False
        silent_since = [max(site.heard_at, ended_at) for site in self._sites.connected()]
        return all(self._now > since + self._grace_s for since in silent_since)

    def save(self) -> None:
        if self._ledger:
            self._ledger.save(waits=True)

    def status(self) -> HubStatus:
        status, ledger = HubStatus(sites=self._sites.statuses()), self._ledger
        if ledger:
            status.state = "finished" if ledger.has_ended else "running"
            status.step, status.rounds = ledger.progress.step, ledger.rounds.closed
        if ledger and self.is_done():
            # A site that was sent the final weights may exit before its last message is out.
            served = {n for n, site in self._sites.latest().items() if site.sent == ledger.number}
            for site in status.sites:
                if site.site in served and site.state in ("training", "absent"):
                    site.state = "left"
        losses = [site.loss for site in self._sites.members().values() if site.loss is not None]
        status.loss = statistics.fmean(losses) if losses else None
        return status

    # Coming and going.

    def _greet(self, peer: bytes, hello: m.Hello) -> None:
        if hello.version != own_version():
            raise ValueError(f"the hub runs {own_version()}, and this site {hello.version[:80]!r}")
        step = self._ledger.progress.step if self._ledger else 0
        welcome = m.Welcome(self._least_sites, bool(self._sites.connected()), self._job, step)
        self._send(peer, Parcel(welcome))

    def _awaits_returns(self) -> bool:
        if self._returning_until is None:
            self._returning_until = self._now + RETURNING_S * bool(self._sites.by_incarnation)
        are_all_back = all(site.peer for site in self._sites.latest().values())
        return self._now < self._returning_until and not are_all_back

    def _answer_newcomers(self) -> None:
        while self._newcomers:
            peer = next(iter(self._newcomers))
            try:
                self._admit(peer, *self._newcomers.pop(peer))
            except ValueError as error:
                self.turn_away(peer, str(error))
        if self._shares.askers:
            self._probe(everyone=True)  # a site that has been killed gives up its share
            tokens = [site.record.token for site in self._sites.connected()]
            has_trained = bool(self._ledger and self._ledger.progress.step > m.SKETCHED_STEPS)
            for peer, share in self._shares.answer(tokens, has_trained, self._now):
                self._send(peer, Parcel(share))

    def _admit(self, peer: bytes, join: m.Join, address: str | None) -> None:
        self._probe(everyone=True)  # a site that is started again may take its old number
        if not self._ledger and not self._sites.connected():
            RoundPlans(join.run)
            self._run, self._most_bytes = join.run, most_bytes(join.run)
        assert self._run
        require_same(self._run, join.run)
        site = self._sites.with_token(join.token)
        if site and site.record.refusal:
            raise SetupError(site.record.refusal)
        if not site and len(self._sites.connected()) >= MAX_SITES:
            raise SetupError(f"a hub takes at most {MAX_SITES} sites")
        site = site or self._sites.add(join.token, join.name, join.site)
        self._shares.note_join(join.token)
        site.address, site.process, site.chase = address, join.process or None, None
        self._by_peer.pop(site.peer or b"", None)
        self._by_peer[peer], self._job = site, join.job or self._job
        site.peer, site.heard_at, site.known = peer, self._now, join.checksums
        site.state = "catching up" if self._ledger else "waiting"
        site.is_host = join.job is not None
        self._founder = None if site is self._founder else self._founder
        is_ours = (
            self._ledger
            and join.history == self._ledger.history
            and join.seen <= self._ledger.number
        )
        site.sent, site.seen = (join.seen, join.seen) if is_ours else (None, 0)
        logger.info(f"{_sentence(site)} has joined, which makes {len(self._sites.connected())}.")
        self._tell(site, m.Admitted(site.incarnation, site.record.site, self._least_sites))
        if is_ours:
            self._note_seen(site, join.seen)
        else:
            self._catch_up(site)

    def _drop(self, site: Site, state: SiteState, why: str) -> None:
        """Rounds no longer wait for it. In any state but "catching up", its connection is over."""
        if not self.has_ended:
            logger.warning(f"{_sentence(site)} {why}.")
            self._sites.absences[site.record.site] += site.state == "training"
        site.state, site.counted_steps = state, None
        self._founder = None if site is self._founder else self._founder
        if state == "catching up":
            self._tell(site, m.Awaited(False))
        else:
            self._by_peer.pop(site.peer or b"", None)
            site.peer = None
            if self._ledger and not (self.has_ended or self._sites.connected()):
                self.save()
                logger.info(f"No site is left. The run waits at step {self._ledger.progress.step}.")

    def _refuse(self, site: Site, refusal: m.Refusal) -> None:
        self._tell(site, refusal)
        site.record.refusal = refusal.reason
        self._sites.save()
        for poll in self._polls.values():
            poll.answers.pop(site.incarnation, None)
        self._drop(site, "refused", f"is left out, and was told: {refusal.reason.rstrip('.')}")

    def _tell(self, site: Site, message: m.Message, body: Content = b"") -> None:
        if site.peer and not self._send(site.peer, Parcel(message, body)):
            self._drop(site, "absent", "has lost its connection")

    def _probe(self, everyone: bool = False) -> None:
        """A killed site's connection closes at once, so it costs no grace period."""
        # Idle ones only once a second.
        is_new_second, self._probed_at = int(self._now) != int(self._probed_at), self._now
        poll = self._ending or (self._ledger and self._polls.get(self._ledger.rounds.closed + 1))
        is_late = poll and poll.due_at is not None and self._now - poll.due_at > PROBE_EVERY_S
        for site in self._sites.connected():
            is_missing = is_late and poll and site.incarnation not in poll.answers
            is_idle = is_new_second and self._now - site.heard_at > self._grace_s
            if everyone or is_missing or is_idle:
                self._tell(site, m.Probe())
        for peer in self._shares.askers if is_new_second else ():
            if not self._send(peer, Parcel(m.Probe())):
                self._shares.forget(peer)

    # The start.

    @property
    def _packing_s(self) -> float:
        """For which a site may be silent, while it gathers all its weights."""
        return 4 * sum(sizes_of(self._run)) / _LEAST_PACKING_RATE if self._run else 0

    def _call_founder(self) -> None:
        sites = self._sites.connected()
        if (
            self._founder
            and self._now - self._founder.heard_at > membership.FIRST_ROUND_S + self._packing_s
        ):
            self._founder.heard_at, self._founder = 0, None
        if not self._founder and len(sites) >= self._least_sites:
            self._founder = next((site for site in sites if site.heard_at), sites[0])
            self._founder.heard_at = self._now
            assert self._run
            known = self._pretrained.among(self._run, self._founder.known)
            self._tell(self._founder, m.Call(is_final=False, with_untrained=True, known=[*known]))

    def _found(self, founder: Site, body: Content) -> None:
        assert self._run
        known = self._pretrained.among(self._run, founder.known)
        tensors = read_weights(body, self._run, whole=True, known=known)
        if self._pretrained.place:
            logger.info(
                f"{len(known)} of the run's {len(self._run.names)} tensors are in "
                f"{self._pretrained.place}, and were not sent."
            )
        if not all(tensor.isfinite().all() for tensor in weights_in(tensors).values()):
            raise ValueError("the model's first weights hold inf or NaN")
        sites = self._sites.connected()
        self._begin(Ledger.found(self._folder, self._run, tensors, len(sites)))
        logger.info(f"The run starts with {len(sites)} site{'s' * (len(sites) > 1)}.")
        for site in sites:
            self._catch_up(site)
            self._await(site)
            site.speed = 1

    def _begin(self, ledger: Ledger) -> None:
        self._ledger, self._run, self._most_bytes = ledger, ledger.run, most_bytes(ledger.run)
        self._rounds = Rounds(ledger, self._sites, self._refuse)

    # The run.

    def _hear_site(self, site: Site, message: m.Message, body: Content) -> None:
        ledger, is_open = self._ledger, not self.has_ended
        match message:
            case m.Leave():
                self._drop(site, "left", "has left")
            case m.Weights() if site is self._founder and self._run and not ledger:
                self._found(site, body)
            case m.Weights(edited=edited) if self._ending and ledger:
                tensors = read_weights(body, ledger.run, whole=True)
                self._ending.answers[site.incarnation] = tensors, edited
                ledger.keep_untrained(tensors)
            case m.Buffers() if ledger and is_open:
                ledger.keep_untrained(unpack(body))
            case m.Loss(value=loss):
                site.loss = loss if math.isfinite(loss) else None
            case m.FirstGradients(sketches=sketches) if ledger and is_open:
                self._rounds.refuse_copies(site, sketches)
            case m.Seen(number=number, received=received):
                self._note_seen(site, number)
                if ledger and site.state == "catching up":
                    self._judge_link(site, received, ledger.published_bytes)
            case m.Answer() if ledger and is_open:
                self._note_answer(ledger, site, message, body)
            case m.Due(round=number) if ledger and number in ledger.rounds:
                self._polls[number].fall_due(self._now)
            case m.Edit(step=step) if ledger and is_open:
                self._publish(self._rounds.edit(site, step, body))
            case m.Sample(due=due) if ledger and is_open:
                self._rounds.surveys.note_sample(site.incarnation, due, body)
            case m.Grow(run=trained) if ledger and is_open and not self._ending:
                self._publish(self._rounds.grow(site, trained, body))
                self._run, self._most_bytes = ledger.run, most_bytes(ledger.run)
            case m.Finish(steps=steps):
                site.report = replace(site.report, steps=steps)
                self._finishing[site.incarnation] = message

    def _note_answer(self, ledger: Ledger, site: Site, answer: m.Answer, body: Content) -> None:
        site.report = replace(answer.report, steps=max(answer.report.steps, site.report.steps))
        self._note_seen(site, answer.seen)
        if not (opened := ledger.rounds.get(answer.round)):
            return None
        bits = ledger.shared.rule.bits_at(plan_of(opened.plan))
        if body and len(body) != HEADER_BYTES + wire.record_size(bits) * opened.plan.blocks:
            raise ValueError(f"its answer to round {answer.round} has {len(body)} bytes")
        if body and fields_of(body[:HEADER_BYTES])[CHECKSUM] != opened.header_checksum:
            self._drop(site, "catching up", "has drawn other blocks, and gets the run's state anew")
            site.sent = None
            return self._catch_up(site)
        seen = ledger.kept(answer.seen)
        if body and seen and (trip_s := self._now - seen.made_at - answer.since_seen_s) < 3600:
            site.trips.append(max(trip_s, 0))
            site.payload_bytes = len(body)
        poll = self._polls[answer.round]
        row = as_tensor(body)[None] if body else None
        poll.answers[site.incarnation] = Contribution(
            answer.report, None if row is None else records_in(row, bits)
        )
        if answer.is_due:
            poll.fall_due(self._now)
        return None

    def _note_seen(self, site: Site, number: int) -> None:
        if not (ledger := self._ledger) or site.sent is None or number > site.sent:
            return
        site.seen = max(site.seen, number)
        self._catch_up(site)
        age_s = self._now - kept.made_at if (kept := ledger.kept(number + 1)) else float("inf")
        is_near = membership.has_caught_up(ledger.number - number, age_s, site.report.ping_s)
        if site.state == "catching up" and is_near and not self.has_ended:
            self._await(site)

    def _judge_link(self, site: Site, received: int, published: int) -> None:
        chase, now = site.chase, self._now
        if chase and not chase.is_broken(now):
            chase.heard_at = now
            if not chase.is_over(now):
                return
            if reason := chase.why_hopeless(now, received, published):
                self._refuse(site, m.Refusal("exchange", reason))
        site.chase = Chase(now, received, published, heard_at=now)

    def _await(self, site: Site) -> None:
        if site.peer:
            site.state, site.heard_at, site.chase = "training", self._now, None
            self._tell(site, m.Awaited(True))
            if self._ending:
                self._tell(site, m.Call(is_final=True))

    def _catch_up(self, site: Site) -> None:
        if not (ledger := self._ledger):
            return
        while site.peer and (
            site.sent is None or site.sent < min(ledger.number, site.seen + WINDOW)
        ):
            if site.sent is not None and (kept := ledger.kept_parcel(site.sent + 1)):
                site.sent += 1
                self._tell(site, *kept)
            else:
                self._tell(site, *ledger.snapshot(site.known))
                site.sent, site.seen, site.known = ledger.number, ledger.number, {}

    def _is_complete(self, poll: Poll[Any], patience_s: float) -> bool:
        heard_at = {
            incarnation: site.heard_at for incarnation, site in self._sites.members().items()
        }
        for incarnation in membership.overdue(poll, heard_at, patience_s, self._now):
            self._drop(
                self._sites.by_incarnation[incarnation], "catching up", "did not answer in time"
            )
        return membership.may_close(poll, self._sites.members())

    def _try_to_close(self, ledger: Ledger) -> bool:
        number = ledger.rounds.closed + 1
        patience_s = self._grace_s + membership.FIRST_ROUND_S * (number <= membership.FIRST_ROUNDS)
        if not self._is_complete(self._polls[number], patience_s):
            return False
        self._publish(self._rounds.close(self._polls.pop(number).answers))
        return True

    def _try_to_end(self, poll: Poll[tuple[Tensors, list[int]]]) -> None:
        # A site answers between two of its steps.
        longest_step_s = max(
            (site.report.step_s for site in self._sites.members().values()), default=0
        )
        if not self._is_complete(poll, self._grace_s + 2 * longest_step_s + self._packing_s):
            return
        self._ending = None
        if final := self._rounds.end(poll.answers) or (
            self._end and self._rounds.end_alone(self._end.steps)
        ):
            self._has_just_ended, self._end = True, None
            self._publish(final)
            self.save()
            logger.info(f"The run has ended at step {self.status().step}.")

    def _publish(self, parcel: Parcel | None) -> None:
        ledger = self._ledger
        if not (parcel and ledger and isinstance(entry := parcel.message, m.Entry)):
            return
        sites = [self._sites.by_incarnation[incarnation].record.site for incarnation in entry.parts]
        self._folder.add_entry(parcel, sites, ledger.drawn_for(entry))
        ledger.keep(parcel, self._now)
        for site in self._sites.connected():  # first, since they wait for it
            if site.sent == entry.number - 1 and site.sent < site.seen + WINDOW:
                site.sent = entry.number
                self._tell(site, *_without_own_records(entry, parcel.body, site.incarnation))
        ledger.apply(parcel)
        ledger.save_if_due()


def _without_own_records(entry: m.Entry, body: Content, incarnation: int) -> Parcel:
    if not entry.shares or incarnation not in entry.parts:
        return Parcel(entry, body)
    assert isinstance(body, bytearray)
    length = len(body) // len(entry.parts)
    first, rest = memoryview(body)[:length], memoryview(body)[length:]
    own, other = (first, rest) if incarnation == entry.parts[0] else (rest, first)
    return Parcel(replace(entry, omitted_checksum=zlib.crc32(own)), other)


def _sentence(site: Site) -> str:
    return f"S{str(site)[1:]}"
