"""A site's side of the talk with its hub, which a thread keeps up beside the training steps."""

import logging
import os
import socket
import threading
import time
import zlib
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import NamedTuple, Protocol

import torch
from msgspec.structs import replace
from torch import Tensor

from gsbp_ray.compression.checks.status import HEADER_BYTES
from gsbp_ray.compression.gsbp.method import records_in
from gsbp_ray.compression.gsbp.shared_state import Sampler
from gsbp_ray.compression.gsbp.update_rule import UpdateRule
from gsbp_ray.compression.replica.parameters import start_copy_to_host, to_device
from gsbp_ray.errors import SetupError
from gsbp_ray.exchange.hub.client.access import HubAccess
from gsbp_ray.exchange.hub.client.device_order import OrderedLock
from gsbp_ray.exchange.hub.pacing import Pacing
from gsbp_ray.exchange.hub.protocol import messages as m
from gsbp_ray.exchange.hub.protocol.join_code import JoinCode
from gsbp_ray.exchange.hub.protocol.link import HubLink, LinkEvent
from gsbp_ray.exchange.hub.protocol.messages import Parcel
from gsbp_ray.exchange.hub.protocol.wire import PIECE_BYTES
from gsbp_ray.exchange.hub.state import (
    OpenRound,
    OpenRounds,
    Tensors,
    mean_in,
    most_bytes,
    plan_of,
)
from gsbp_ray.records.file_bytes import Content
from gsbp_ray.transport.tensor_files import unpack

logger = logging.getLogger(__name__)

_FIRST_WARNING_S, _WARN_EVERY_S, _CONFIRM_EVERY_S = 2, 60, 0.25


class Revert(m.Message):
    """The site's own verdict: another site has made the edit of these tensors for all."""

    indices: list[int]


class Reading(m.Message):
    """The first worker's call of a method that all workers of a sharded site must make."""

    method: str
    numbers: list[int]


EventMessage = m.Entry | m.Snapshot | m.Admitted | m.Refusal | Revert | Reading


class Event(NamedTuple):
    """What the site's workers are to apply to their weights, or to learn."""

    message: EventMessage
    tensors: Tensors
    plan: m.Plan | None = None  # of a round


class Site(Protocol):
    """What the participant needs of its site. All is called with the lock held."""

    def describe(self, sites: int) -> m.RunDescription: ...

    def checksums(self) -> dict[str, int]: ...

    def encode(self, opened: OpenRound, is_due: bool) -> Tensor | None:
        """A row with a header and the records. None while the weights are not the site's own."""

    def report(self) -> m.Report: ...


class _Payload(NamedTuple):
    """A site's answer to a round."""

    row: Tensor | None
    body: Callable[[], bytes]  # which waits for a GPU, so only the thread calls it


class _Request(NamedTuple):
    """What is said again on a new connection, until the hub's entries show that it was heard."""

    parcel: Callable[[], Parcel]
    is_settled: Callable[[], bool]


class Participant:
    """The connection of a site's first worker. Hold `lock` to use it."""

    def __init__(
        self,
        access: HubAccess,
        place: int,
        token: str,
        site: Site,
        sampler: Sampler,
        lock: OrderedLock,
    ) -> None:
        """`place` is that of the site's optimizer among its others."""
        self._access, self._place, self._site, self._sampler = access, place, site, sampler
        self._code, self._device = JoinCode.parse(access.code), sampler.posterior.age.device
        self.lock, self.pacing = lock, Pacing()
        self.is_awaited = False
        self.call: m.Call | None = None  # that is still to be answered
        self.is_ending = False  # its final weights are on their way, so it takes no more steps
        self.round_bytes = self.other_bytes = 0
        self.events: list[Event] = []
        self._token, self._incarnation = token, -1
        self._number: int | None = None
        self._received = 0
        self._history: str | None = None
        self._rounds: OpenRounds | None = None
        self.progress, self.run = m.Progress(), site.describe(2)  # as of the last entry heard
        self._seen, self._seen_at, self._ping_s = 0, 0.0, 0.0
        self._event_bytes, self._most_bytes = 0, most_bytes(self.run)
        # For each open round that has no answer yet: when it opened, and how many steps ahead.
        self._unanswered: dict[int, tuple[float, int]] = {}
        self._sent: dict[int, _Payload] = {}
        self._requests: dict[object, _Request] = {}
        self._outbox: deque[Callable[[], Parcel]] = deque()
        self._is_admitted = self._is_leaving = False
        self._wake_at = 0.0
        self._wake = os.pipe()
        self._thread = threading.Thread(target=self._run, name="gsbp hub link", daemon=True)
        self._thread.start()

    def take_events(self) -> list[Event]:
        events, self.events, self._event_bytes = self.events, [], 0
        return events

    def keep_pace(self, steps: int) -> bool:
        """With all events applied: answer what is due. Returns whether the next step may begin."""
        if not self.is_awaited or (rounds := self._rounds) is None:
            return False
        plans = {number: each.plan for number, each in rounds.items()}
        if due := self.pacing.falls_due(steps, rounds.closed, plans):
            if due in self._unanswered:
                self._answer(due, is_due=True)
            else:
                self.request(("due", due), lambda: Parcel(m.Due(due)), lambda: due not in rounds)
        return self.pacing.may_step(steps, rounds.closed)

    def unanswered(self) -> list[OpenRound]:
        return [self._rounds[number] for number in self._unanswered] if self._rounds else []

    def begin_step(self) -> None:
        self.pacing.begin_step(time.monotonic())
        if self._next_deadline() < self._wake_at:
            self._wake_thread()

    def request(
        self, topic: object, parcel: Callable[[], Parcel], is_settled: Callable[[], bool]
    ) -> None:
        """Send what `parcel` gives in the thread, unless a request on that topic stands."""
        if topic not in self._requests:
            self._requests[topic] = _Request(parcel, is_settled)
            self._send(parcel)

    def tell(self, parcel: Parcel) -> None:
        """What may as well be lost with the connection."""
        self._send(lambda: parcel)

    def has_requested(self, topic: object) -> bool:
        return topic in self._requests

    def answer_call(self, weights: Parcel) -> None:
        assert self.call
        self.is_ending, self.call = self.call.is_final, None
        self._send(lambda: weights)

    def ask_for_snapshot(self) -> None:
        self._history, self.is_awaited = None, False
        self._join()

    def add_event(
        self, message: EventMessage, tensors: Tensors | None = None, plan: m.Plan | None = None
    ) -> None:
        self.events.append(event := Event(message, tensors or {}, plan))
        self._event_bytes += 1000 + sum(tensor.nbytes for tensor in event.tensors.values())
        self.lock.notify_all()

    def leave(self) -> None:
        """Call it without the lock."""
        with self.lock:
            self._say_goodbye()
        self._thread.join(5)

    def _say_goodbye(self) -> None:
        if not self._is_leaving:
            self._say(m.Leave())
            self._is_leaving = True
            self._wake_thread()

    def _say(self, message: m.Message) -> None:
        self._send(lambda: Parcel(message), is_join=isinstance(message, m.Join))

    def _send(self, parcel: Callable[[], Parcel], is_join: bool = False) -> None:
        if self._is_admitted or is_join:
            self._outbox.append(parcel)
            if threading.current_thread() is not self._thread:
                self._wake_thread()

    def _wake_thread(self) -> None:
        if self._thread.is_alive():
            os.write(self._wake[1], b".")

    def _run(self) -> None:
        link = HubLink(self._code, self._most_bytes)
        os.set_blocking(self._wake[0], False)
        try:
            with torch.no_grad(), self.lock.as_the_sites_thread():
                self._talk(link)
        except Exception as error:
            failure = m.Refusal("exchange", f"the link to the hub failed: {error!r}")
            with self.lock:
                is_setup = type(error) is SetupError
                self.add_event(m.Refusal("setup", str(error)) if is_setup else failure)
        finally:
            link.close(linger_s=1)

    def _talk(self, link: HubLink) -> None:
        up_at = confirmed_at = behind_since = time.monotonic()
        warn_after, is_leaving = _FIRST_WARNING_S, False
        while not is_leaving:
            for arrival in link.receive(max(self._wake_at - time.monotonic(), 0), self._wake[0]):
                with self.lock:
                    self._received = link.received
                    if arrival is LinkEvent.DISCONNECTED:
                        self._is_admitted = self.is_awaited = self.is_ending = False
                        self.call = None
                        self._outbox.clear()
                    elif isinstance(arrival, Parcel):
                        self._hear(*arrival, link.greeted_at)
                        self.lock.notify_all()
                    elif time.monotonic() - confirmed_at > _CONFIRM_EVERY_S:
                        confirmed_at = time.monotonic()
                        self._say(m.Seen(self._seen, self._received))
                self._flush(link)
            with suppress(BlockingIOError):
                os.read(self._wake[0], 4096)
            with self.lock:
                now, is_leaving = time.monotonic(), self._is_leaving
                for number in [n for n in self._unanswered if self._deadline(n) <= now]:
                    self._answer(number, is_due=False)
                self._wake_at = min(self._next_deadline(), now + 1)
            self._flush(link)
            if self.is_awaited or not link.is_up or link.received < PIECE_BYTES:
                behind_since = now
            elif now - behind_since > _WARN_EVERY_S:
                logger.warning(
                    f"Still catching up with the run, with {link.received:,} bytes so far."
                )
                behind_since = now
            if link.is_up:
                up_at, warn_after = now, _FIRST_WARNING_S
            elif now - up_at > (timeout_s := self._access.timeout_s):
                reason = f"there was no hub for {timeout_s:g} s: {link.trouble()}"
                with self.lock:
                    return self.add_event(m.Refusal("exchange", reason))
            elif now - up_at > warn_after:
                logger.warning(f"Waiting for the hub: {link.trouble()}")
                warn_after += _WARN_EVERY_S
        return None

    def _flush(self, link: HubLink) -> None:
        while self._outbox:
            parcel = self._outbox.popleft()()
            if isinstance(parcel.message, m.Answer | m.Due):
                self.round_bytes += link.send(parcel)
            else:
                self.other_bytes += link.send(parcel)

    def _hear(self, message: m.Message, body: Content, greeted_at: float) -> None:
        match message:
            case m.Welcome(sites=sites):
                self._ping_s, self._sites = time.monotonic() - greeted_at, sites
                self._join()
            case m.Admitted():
                self._incarnation, self._is_admitted = message.incarnation, True
                self._number = message.site
                self.add_event(message)
                for request in self._requests.values():
                    self._send(request.parcel)
            case m.Awaited(is_awaited=is_awaited):
                self.is_awaited = is_awaited
                if not is_awaited:
                    logger.warning("The hub went on without this site, which now catches up.")
                    self._say(m.Seen(self._seen, self._received))
            case m.Call():
                self.call = message
            case m.Entry():
                self._follow(message, body)
            case m.Snapshot():
                self._adopt(message, unpack(body))
            case m.Refusal():
                self.add_event(message)
                self._is_leaving = True

    def _join(self) -> None:
        name = os.environ.get("GSBP_SITE") or socket.gethostname()
        checksums = self._site.checksums() if self._rounds is None else {}
        known = self._history, self._seen, checksums, self._place, self._number, os.getpid()
        self._is_admitted, run = False, self._site.describe(self._sites)
        self._say(m.Join(self._token, name[:200], run, self._access.job, *known))

    def _adopt(self, snapshot: m.Snapshot, tensors: Tensors) -> None:
        self.run, self._rounds = snapshot.run, OpenRounds(self._sampler, snapshot.run)
        self._rounds.load(snapshot, tensors)
        self._history, self._unanswered, self._sent = snapshot.history, {}, {}
        self._requests = {topic: r for topic, r in self._requests.items() if topic == "finish"}
        self.events = [each for each in self.take_events() if isinstance(each.message, m.Admitted)]
        self.pacing.restart()
        self.add_event(snapshot, tensors)
        self._note_position(snapshot)

    def _follow(self, entry: m.Entry, body: Content) -> None:
        if not self._history or not self._is_admitted:
            return None  # it was on its way when the site asked for a snapshot
        assert self._rounds is not None
        assert entry.number == self._seen + 1
        if entry.kind != "round":
            self.add_event(entry, unpack(body))
        elif not self._close_round(self._rounds, entry, body):
            return self.ask_for_snapshot()
        if entry.run:
            self.run = entry.run
            self._rounds.resize(entry.run)
        self._rounds.open_next(entry.opens)
        self._note_position(entry)
        if self._event_bytes > 2 * self._most_bytes and entry.kind == "round":
            self.ask_for_snapshot()  # in a long pause, which is then cheaper to keep
        return None

    def _close_round(self, rounds: OpenRounds, entry: m.Entry, body: Content) -> bool:
        """Returns False if the entry counts on an answer that a snapshot has made the site drop."""
        self._unanswered.pop(rounds.closed + 1, None)
        sent = self._sent.pop(rounds.closed + 1, None)
        if entry.omitted_checksum is not None:
            own = sent.body()[HEADER_BYTES:] if sent else b""
            if not own or zlib.crc32(own) != entry.omitted_checksum:
                return False
            assert isinstance(body, bytearray)
            body = bytearray(own) + body if entry.parts[0] == self._incarnation else body + own
        terms = mean_in(entry, body, rounds.oldest.plan, rounds.rule).terms
        tensors = {"terms": to_device(terms, self._device)}
        closed = rounds.close_oldest(tensors["terms"], entry.progress)
        if sent and sent.row is not None and self._incarnation in entry.parts:
            tensors["sent"] = sent.row
        self.add_event(entry, tensors | {"drawn": closed.draw.blocks}, closed.plan)
        return True

    def _note_position(self, reached: m.Entry | m.Snapshot) -> None:
        assert self._rounds is not None
        self._seen, self._seen_at = reached.number, time.monotonic()
        self.progress, ahead = reached.progress, 0
        if reached.kind == "final" if isinstance(reached, m.Entry) else reached.is_final:
            self._say_goodbye()
            return
        for number, each in self._rounds.items():
            ahead += each.plan.every
            if number not in self._sent:
                self._unanswered.setdefault(number, (self._seen_at, ahead))
        self._requests = {topic: r for topic, r in self._requests.items() if not r.is_settled()}
        if not (self.is_awaited and isinstance(reached, m.Entry) and reached.kind == "round"):
            self._say(m.Seen(self._seen, self._received))

    def _deadline(self, number: int) -> float:
        assert self._rounds is not None
        plan = self._rounds[number].plan
        deadline = self.pacing.answer_by(*self._unanswered[number], plan, self.progress)
        return deadline if self.is_awaited and deadline is not None else float("inf")

    def _next_deadline(self) -> float:
        return min(map(self._deadline, self._unanswered), default=float("inf"))

    def _answer(self, number: int, is_due: bool) -> None:
        rounds = self._rounds
        assert rounds is not None
        opened = rounds[number]
        row = (
            None if any(map(_replaces_weights, self.events)) else self._site.encode(opened, is_due)
        )
        bits = rounds.rule.bits_at(plan_of(opened.plan))
        if row is not None:
            self._withhold_taken(records_in(row, bits)[0], opened.draw.blocks, rounds.rule)
        copied = None if row is None else start_copy_to_host(row)

        @cache
        def body() -> bytes:
            has_moved = copied and records_in(copied(), bits)[..., 0].any()
            return copied().numpy().tobytes() if copied and has_moved else b""

        del self._unanswered[number]
        self._sent[number] = _Payload(row, body)
        report = replace(self._site.report(), step_s=self.pacing.step_s, ping_s=self._ping_s)
        answer = m.Answer(number, is_due, self._seen, time.monotonic() - self._seen_at, report)
        self.request(
            ("answer", number), lambda: Parcel(answer, body()), lambda: number not in rounds
        )

    def _withhold_taken(self, records: Tensor, drawn: Tensor, rule: UpdateRule) -> None:
        """What an earlier round has taken is still in the residual until that round lands."""
        for event in self.events:
            if event.plan and "sent" in event.tensors:
                earlier = records_in(event.tensors["sent"], rule.bits_at(plan_of(event.plan)))
                is_taken = torch.zeros_like(self._sampler.posterior.age, dtype=torch.bool)
                is_taken[event.tensors["drawn"]] = earlier[0, :, 0] > 0
                records.masked_fill_(is_taken[drawn, None], 0)


def _replaces_weights(event: Event) -> bool:
    return not isinstance(event.message, m.Entry) or event.message.kind not in ("round", "survey")
