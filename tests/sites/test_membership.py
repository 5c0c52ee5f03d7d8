"""The membership rules in a seeded simulation: the real hub, scripted sites, a made-up clock."""

import heapq
import random
from dataclasses import dataclass, field
from itertools import count, pairwise

import pytest
import torch
from msgspec.structs import replace

from gsbp_ray.exchange.hub.protocol import messages as m
from gsbp_ray.exchange.hub.protocol.messages import Parcel
from gsbp_ray.exchange.hub.server import membership
from gsbp_ray.exchange.hub.server.hub import PROBE_EVERY_S, Hub
from gsbp_ray.runs.store.hub_folder import HubFolder
from harness.scripted_site import ScriptedSite, setup_of

GRACE_S, STEP_S, MOST_LATENCY_S, FAULTS_UNTIL_S = 2.0, 0.2, 0.04, 30
SETUP = setup_of(sizes=[700, 64, 3000], ratio=20)
OF_ALL = "kill the hub", "all leave"


@dataclass
class Machine:
    name: str
    latency_s: float
    site: ScriptedSite | None = None
    peer: bytes | None = None
    frozen_until: float = 0
    stepping: set = field(default_factory=set)


class Simulation:
    def __init__(self, home, seed):
        self.random, self.now, self._events, self._order = random.Random(seed), 0.0, [], count()
        self.folder = HubFolder(home)
        self.folder.create()
        self.machines = [
            Machine(f"m{i}", self.random.uniform(0, MOST_LATENCY_S))
            for i in range(self.random.randint(2, 5))
        ]
        self.closed_at, self.given, self.entries, self.freezes = [], set(), {}, []
        self.idle = []  # the spans in which all had left
        self.hub = Hub(self.folder, 2, GRACE_S, self.send_to_site)
        for machine in self.machines:
            self.after(self.random.uniform(0, 2), self.start, machine)
        self.after(0, self.tick)

    def after(self, seconds, action, *arguments):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action, arguments))

    def run_until(self, end):
        while self._events[0][0] < end:
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)

    def tick(self):
        self.hub.advance(self.now)
        self.after(PROBE_EVERY_S, self.tick)

    def start(self, machine):
        machine.site, machine.frozen_until = (
            ScriptedSite(SETUP, machine.name, self.random.getrandbits(32)),
            0,
        )
        self.connect(machine)

    def connect(self, machine):
        if machine.site and not machine.peer:
            machine.peer, machine.stepping = self.random.randbytes(8), set()
            self.send_to_hub(machine, [machine.site.join()])

    def send_to_hub(self, machine, parcels):
        for parcel in parcels:
            self.after(machine.latency_s, self.arrive_at_hub, machine, machine.peer, parcel)

    def arrive_at_hub(self, machine, peer, parcel):
        if peer and peer == machine.peer:
            if isinstance(parcel.message, m.Answer):
                self.given.add((machine.site.incarnation, parcel.message.round))
            self.hub.note_progress(peer, self.now)
            self.hub.hear(peer, parcel, self.now)
            self.hub.advance(self.now)

    def send_to_site(self, peer, parcel):
        if isinstance(entry := parcel.message, m.Entry):
            if entry.number not in self.entries:
                self.closed_at.append(self.now)
            whole = replace(entry, omitted_checksum=None)  # a site is spared its own records
            assert self.entries.setdefault(entry.number, whole) == whole
        machine = next((each for each in self.machines if each.peer == peer), None)
        if machine:
            wait_s = max(machine.latency_s, machine.frozen_until - self.now + machine.latency_s)
            self.after(wait_s, self.arrive_at_site, machine, peer, [parcel])
        return machine is not None

    def arrive_at_site(self, machine, peer, parcels):
        if peer == machine.peer:
            for parcel in parcels:
                self.send_to_hub(machine, machine.site.hear(parcel))
            for number in set(machine.site.unanswered()) - machine.stepping:
                machine.stepping.add(number)
                self.after(STEP_S * self.random.uniform(0.5, 1), self.answer, machine, peer, number)

    def answer(self, machine, peer, number):
        if peer == machine.peer and machine.frozen_until > self.now:
            self.after(machine.frozen_until - self.now, self.answer, machine, peer, number)
        elif peer == machine.peer:
            machine.stepping.discard(number)
            if number in machine.site.unanswered():
                self.send_to_hub(machine, [machine.site.answer(number)])

    def leave(self, machine, away_s):
        """As a script does that exits without finishing, and is started again."""
        if machine.peer:
            self.arrive_at_hub(machine, machine.peer, Parcel(m.Leave()))
            machine.peer = machine.site = None
            self.after(away_s, self.start, machine)

    def cause_fault(self):
        """The first machine stays healthy, unless the fault is one of all."""
        machine, away_s = (
            self.random.choice(self.machines[1:]),
            self.random.uniform(0.1, 3 * GRACE_S),
        )
        fault = self.random.choice(["kill", "cut", "freeze", "freeze", "leave", *OF_ALL])
        if fault == "all leave":
            self.idle.append((self.now, self.now + away_s))
            for each in self.machines:
                self.leave(each, away_s)
        elif fault in OF_ALL:
            for each in self.machines:
                each.peer = None
                self.after(max(each.frozen_until - self.now, 0), self.connect, each)
            self.hub = Hub(self.folder, 2, GRACE_S, self.send_to_site)
        elif not machine.peer or machine.frozen_until > self.now:
            return
        elif fault == "leave":
            self.leave(machine, away_s)
        elif fault == "freeze":
            machine.frozen_until = self.now + away_s
            self.freezes.append(self.now)
        else:
            machine.peer, machine.site = None, machine.site if fault == "cut" else None
            self.after(away_s, self.connect if fault == "cut" else self.start, machine)


@pytest.mark.parametrize("seed", range(25))
def test_any_faults_cost_at_most_a_grace_period_each_and_all_return(tmp_path, seed):
    world = Simulation(tmp_path, seed)
    for _ in range(world.random.randint(1, 12)):
        world.after(world.random.uniform(4, FAULTS_UNTIL_S), world.cause_fault)
    world.run_until(FAULTS_UNTIL_S + 5 * GRACE_S)

    usual_s = 2 * (STEP_S + 2 * MOST_LATENCY_S) + 3 * PROBE_EVERY_S + membership.CAUGHT_UP_S
    stalls = [(start, end) for start, end in pairwise(world.closed_at) if end - start > usual_s]
    for left_at, back_at in world.idle:
        stalls = [(a, b) for a, b in stalls if not left_at - usual_s < a < b < back_at + usual_s]
    assert not world.hub.has_ended
    assert len(stalls) <= len(world.freezes)
    for start, end in stalls:
        causes = [at for at in world.freezes if start - 3 * GRACE_S < at < end]
        assert end - start < len(causes) * GRACE_S + usual_s
    assert world.closed_at[-1] > world.now - usual_s

    # A round may close as the last site leaves, and then nobody hears of it.
    assert max(world.entries) - len(world.entries) <= len(world.idle)
    for number, entry in world.entries.items():
        assert all((incarnation, number) in world.given for incarnation in entry.parts)
    last = world.entries[max(world.entries)]
    assert sorted(last.parts) == sorted(machine.site.incarnation for machine in world.machines)
    assert len(world.hub.status().sites) == len(world.machines)

    world.send_to_hub(world.machines[0], [Parcel(m.Finish(10**6, is_for_all=False))])
    world.run_until(world.now + 1)
    assert world.hub.has_ended
    first, *others = (torch.cat(machine.site.shared.weights) for machine in world.machines)
    assert all(torch.equal(first, other) for other in others)


def test_a_round_that_is_due_nowhere_waits_for_ever():
    poll = membership.Poll({1: "by the clock"})
    assert not membership.may_close(poll, [1])
    assert membership.overdue(poll, {1: 0, 2: 0}, GRACE_S, now=1e9) == []


def test_a_site_whose_upload_is_under_way_is_not_overdue():
    poll = membership.Poll({1: "due"}, due_at=10)
    assert membership.overdue(poll, {1: 10, 2: 0, 3: 19}, GRACE_S, now=20) == [2]
