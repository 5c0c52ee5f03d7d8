"""A site's side of the talk with its hub, which a thread keeps up beside the training steps."""

import logging
import os
import secrets
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import safetensors.torch
import torch
from msgspec.structs import replace
from torch import Tensor

from gsbp_ray.compression.gsbp.update_rule import MANY_REPLICAS
from gsbp_ray.errors import SetupError
from gsbp_ray.exchange.hub.client.pacing import Pacing
from gsbp_ray.exchange.hub.protocol import messages as m
from gsbp_ray.exchange.hub.protocol.join_code import JoinCode
from gsbp_ray.exchange.hub.protocol.link import Event, HubLink
from gsbp_ray.exchange.hub.protocol.messages import Parcel
from gsbp_ray.exchange.hub.state import Draws, Tensors, most_bytes, records_in

logger = logging.getLogger(__name__)

_FIRST_WARNING_S, _WARN_EVERY_S, _CONFIRM_EVERY_S = 2, 60, 0.25


class News(NamedTuple):
    """What the site's workers are to apply to their weights, or to learn."""

    message: m.Entry | m.Snapshot | m.Admitted | m.Refusal
    tensors: Tensors
    plan: m.Plan | None = None  # of a round


class Site(NamedTuple):
    """What the participant needs of its site. All are called with the lock held."""

    setup_for: Callable[[int], m.RunSetup]  # given the number of sites
    checksums: Callable[[], list[int]]
    encode: Callable[
        [m.Plan, Tensor, bool], Tensor | None
    ]  # None while the weights are not its own
    report: Callable[[], m.Report]
    job: str | None


class Participant:
    """Of a site's first worker. Hold `lock` to use it, and to change the global weights."""

    def __init__(self, code: JoinCode, site: Site, device: torch.device, timeout_s: float) -> None:
        self._code, self._site, self._device, self._timeout_s = code, site, device, timeout_s
        self.lock, self.pacing = threading.Condition(), Pacing()
        self.is_awaited = False
        self.call: m.Call | None = None  # that is still to be answered
        self.is_ending = False  # its final weights are on their way, so it takes no more steps
        self.round_bytes = self.other_bytes = 0
        self._token, self._life = secrets.token_hex(16), -1
        self._history: str | None = None
        self._draws: Draws | None = None
        self._progress, self._seen, self._seen_at, self._ping_s = m.Progress(), 0, 0.0, 0.0
        self._news: list[News] = []
        self._news_bytes, self._most_bytes = 0, most_bytes(site.setup_for(2))
        # For each open round that has no answer yet: when it opened, and how many steps ahead.
        self._unanswered: dict[int, tuple[float, int]] = {}
        self._sent: dict[int, Tensor | None] = {}
        # What is said again on a new connection, since the hub may not have heard it.
        self._standing: dict[object, Parcel] = {}
        self._outbox: deque[Parcel] = deque()
        self._is_admitted = self._is_leaving = False
        self._wake_at = 0.0
        self._wake = os.pipe()
        self._thread = threading.Thread(target=self._run, name="gsbp hub link", daemon=True)
        self._thread.start()

    def take_news(self) -> list[News]:
        news, self._news, self._news_bytes = self._news, [], 0
        return news

    def keep_pace(self, steps: int) -> bool:
        """With all news applied: answer what is due. Returns whether the next step may begin."""
        if not (self.is_awaited and self._draws):
            return False
        plans = {number: each.plan for number, each in self._draws.open.items()}
        if due := self.pacing.falls_due(steps, self._draws.closed, plans):
            if due in self._unanswered:
                self._answer(due, is_due=True)
            else:
                self.say(("due", due), Parcel(m.Due(due)))
        return self.pacing.may_step(steps, self._draws.closed)

    def begin_step(self) -> None:
        self.pacing.begin_step(time.monotonic())
        if self._next_deadline() < self._wake_at:
            self._wake_thread()

    def say(self, topic: object, parcel: Parcel) -> None:
        """It stands until the hub's entries show that it was heard."""
        self._standing[topic] = parcel
        self._send(parcel)

    def answer_call(self, weights: Parcel) -> None:
        assert self.call
        self.is_ending, self.call = self.call.is_final, None
        self._send(weights)

    def has_said(self, topic: object) -> bool:
        return topic in self._standing

    def ask_for_snapshot(self) -> None:
        self._history, self.is_awaited = None, False
        self._join()

    def leave(self) -> None:
        """Call it without the lock."""
        with self.lock:
            self._say_goodbye()
        self._thread.join(5)

    def _say_goodbye(self) -> None:
        if not self._is_leaving:
            self._send(Parcel(m.Leave()))
            self._is_leaving = True
            self._wake_thread()

    def _send(self, parcel: Parcel) -> None:
        if self._is_admitted or isinstance(parcel.message, m.Join):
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
            with torch.no_grad(), torch.cuda.device_of(torch.empty(0, device=self._device)):
                self._talk(link)
        except Exception as error:
            reason = f"the link to the hub failed: {error!r}"
            refusal = m.Refusal("exchange", reason)
            with self.lock:
                self._tell(m.Refusal("setup", str(error)) if type(error) is SetupError else refusal)
        finally:
            link.close(linger_s=1)

    def _talk(self, link: HubLink) -> None:
        up_at = confirmed_at = time.monotonic()
        warn_after, is_leaving = _FIRST_WARNING_S, False
        while not is_leaving:
            for arrival in link.receive(max(self._wake_at - time.monotonic(), 0), self._wake[0]):
                with self.lock:
                    if arrival is Event.DISCONNECTED:
                        self._is_admitted = self.is_awaited = self.is_ending = False
                        self.call = None
                        self._outbox.clear()
                    elif isinstance(arrival, Parcel):
                        self._hear(*arrival, link.greeted_at)
                        self.lock.notify_all()
                    elif time.monotonic() - confirmed_at > _CONFIRM_EVERY_S:
                        confirmed_at = time.monotonic()
                        self._send(Parcel(m.Seen(self._seen)))
                self._flush(link)
            with suppress(BlockingIOError):
                os.read(self._wake[0], 4096)
            with self.lock:
                now, is_leaving = time.monotonic(), self._is_leaving
                for number in [n for n in self._unanswered if self._deadline(n) <= now]:
                    self._answer(number, is_due=False)
                self._wake_at = min(self._next_deadline(), now + 1)
            self._flush(link)
            if link.is_up:
                up_at, warn_after = now, _FIRST_WARNING_S
            elif now - up_at > self._timeout_s:
                reason = f"there was no hub for {self._timeout_s:g} s: {link.trouble()}"
                with self.lock:
                    return self._tell(m.Refusal("exchange", reason))
            elif now - up_at > warn_after:
                logger.warning(f"Waiting for the hub: {link.trouble()}")
                warn_after += _WARN_EVERY_S
        return None

    def _flush(self, link: HubLink) -> None:
        while self._outbox:
            parcel = self._outbox.popleft()
            if isinstance(parcel.message, m.Answer | m.Due):
                self.round_bytes += link.send(parcel)
            else:
                self.other_bytes += link.send(parcel)

    def _hear(self, message: m.Message, body: bytes, greeted_at: float) -> None:
        match message:
            case m.Welcome(sites=sites):
                self._ping_s = time.monotonic() - greeted_at
                self._setup = self._site.setup_for(sites)
                self._join()
            case m.Admitted():
                self._admit(message)
            case m.Awaited(is_awaited=is_awaited):
                self.is_awaited = is_awaited
                if not is_awaited:
                    logger.warning("The hub went on without this site, which now catches up.")
                    self._send(Parcel(m.Seen(self._seen)))
            case m.Call():
                self.call = message
            case m.Entry():
                self._follow(message, body)
            case m.Snapshot():
                self._adopt(message, safetensors.torch.load(body))
            case m.Refusal():
                self._tell(message)
                self._is_leaving = True

    def _join(self) -> None:
        name = os.environ.get("GSBP_SITE") or socket.gethostname()
        checksums = [] if self._draws else self._site.checksums()
        known = self._site.job, self._history, self._seen, checksums
        self._is_admitted = False
        self._send(Parcel(m.Join(self._token, name[:200], self._setup, *known)))

    def _admit(self, admitted: m.Admitted) -> None:
        self._life, self._is_admitted = admitted.life, True
        self._tell(admitted)
        for parcel in self._standing.values():
            self._send(parcel)

    def _adopt(self, snapshot: m.Snapshot, tensors: Tensors) -> None:
        # The kernels follow raw addresses, so a site takes no sizes and no rule on the hub's word.
        own = (self._site.setup_for(sites) for sites in (1, MANY_REPLICAS))
        if not (setup := next((s for s in own if s.rule == snapshot.setup.rule), None)):
            raise SetupError("the hub's run has an update rule that this site would not choose")
        snapshot = replace(snapshot, setup=setup)
        self._draws = Draws(setup, self._device)
        self._draws.load(snapshot, tensors)
        self._history, self._unanswered, self._sent = snapshot.history, {}, {}
        self._standing = {topic: p for topic, p in self._standing.items() if topic == "finish"}
        self._news = [news for news in self.take_news() if isinstance(news.message, m.Admitted)]
        self.pacing.restart()
        self._tell(snapshot, tensors)
        self._note_position(snapshot)

    def _follow(self, entry: m.Entry, body: bytes) -> None:
        if not self._history or not self._is_admitted:
            return  # it was on its way when the site asked for a snapshot
        assert self._draws
        assert entry.number == self._seen + 1
        if entry.kind == "round":
            number = self._draws.closed + 1
            records = records_in(body, self._draws.open[number].plan.blocks)
            closed = self._draws.close_oldest(records, entry.progress)
            tensors = {"drawn": closed.drawn, "records": records}
            if (sent := self._sent.pop(number, None)) is not None and self._life in entry.parts:
                tensors["sent"] = sent
            self._unanswered.pop(number, None)
            for topic in "answer", "due":
                self._standing.pop((topic, number), None)
            self._tell(entry, tensors, closed.plan)
        else:
            self._tell(entry, safetensors.torch.load(body))
        self._draws.open_next(entry.opens)
        self._note_position(entry)
        if self._news_bytes > 2 * self._most_bytes and entry.kind == "round":
            self.ask_for_snapshot()  # in a long pause, which is then cheaper to keep

    def _note_position(self, reached: m.Entry | m.Snapshot) -> None:
        assert self._draws
        self._seen, self._seen_at = reached.number, time.monotonic()
        self._progress, ahead = reached.progress, 0
        if reached.kind == "final" if isinstance(reached, m.Entry) else reached.is_final:
            self._say_goodbye()
            return
        for number, each in self._draws.open.items():
            ahead += each.plan.every
            if number not in self._sent:
                self._unanswered.setdefault(number, (self._seen_at, ahead))
        edit = self._standing.get("edit")
        if (
            edit
            and isinstance(edit.message, m.Edit)
            and edit.message.step <= self._progress.edited_at
        ):
            del self._standing["edit"]
        if not (self.is_awaited and isinstance(reached, m.Entry) and reached.kind == "round"):
            self._send(Parcel(m.Seen(self._seen)))

    def _tell(
        self,
        message: m.Entry | m.Snapshot | m.Admitted | m.Refusal,
        tensors: Tensors | None = None,
        plan: m.Plan | None = None,
    ) -> None:
        self._news.append(news := News(message, tensors or {}, plan))
        self._news_bytes += 1000 + sum(tensor.nbytes for tensor in news.tensors.values())
        self.lock.notify_all()

    def _deadline(self, number: int) -> float:
        assert self._draws
        plan = self._draws.open[number].plan
        deadline = self.pacing.answer_by(*self._unanswered[number], plan, self._progress)
        return deadline if self.is_awaited and deadline is not None else float("inf")

    def _next_deadline(self) -> float:
        return min(map(self._deadline, self._unanswered), default=float("inf"))

    def _answer(self, number: int, is_due: bool) -> None:
        assert self._draws
        plan, drawn, _ = opened = self._draws.open[number]
        is_stale = any(news.plan is None for news in self._news)  # a snapshot or an edit waits
        records = None if is_stale else self._site.encode(plan, drawn, is_due)
        if records is not None:
            # What an earlier round has taken is still in the residual until that round lands.
            for news in self._news:
                if "sent" in news.tensors:
                    taken = news.tensors["drawn"][news.tensors["sent"][0, :, 0] > 0]
                    records[0, torch.isin(drawn, taken)] = 0
            records = records if records[..., 0].any() else None
        del self._unanswered[number]
        self._sent[number] = records
        report = replace(self._site.report(), step_s=self.pacing.step_s, ping_s=self._ping_s)
        timing = self._seen, time.monotonic() - self._seen_at
        body = b"" if records is None else records.cpu().numpy().tobytes()
        answer = m.Answer(number, opened.checksum, is_due, *timing, report)
        self.say(("answer", number), Parcel(answer, body))
