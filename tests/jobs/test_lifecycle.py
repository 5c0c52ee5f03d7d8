"""The rules of a job's life, under seeded sequences of faults, on a simulated clock."""

import random
from collections import Counter
from dataclasses import dataclass, field

import pytest

from gsbp_ray.records.causes import Cause, Reason, strongest_stop
from gsbp_ray.runs.lifecycle import Action, Lasting, Observed, Phase, Role, decide
from gsbp_ray.spec.job import ClusterSpec

CLUSTER = ClusterSpec(max_failures=2, stop_timeout_s=100, timeout_s=200)
WORK_S, START_S, SAVE_EVERY_S, VALIDATION_S, BEAT_S = 400, 10, 60, 70, 5
FAULTS = ["worker dies", "driver dies", "driver freezes", "node dies"]
HARMLESS = ["short outage", "node is preempted", "node comes", "shutdown"]
OTHERS = ["worker hangs", "long outage", "nodes stay away", "job error", "stop", "force"]


@dataclass
class Workers:
    began: int
    done: int
    saved: bool = False
    hangs: bool = False
    validates_until: int | None = None
    ending: Reason | None = None


@dataclass
class Driver:
    faults: int
    workers: Workers | None = None
    frozen: bool = False
    since: dict = field(default_factory=dict)


class World:
    """A service, a driver and workers. The first two do only what `decide` says."""

    def __init__(self, events):
        self.events, self.now, self.since = events, 0, {}
        self.driver, self.losses, self.checkpoint = None, 0, 0
        self.phase, self.result, self.driver_ending, self.beat = Phase.WAITING, None, None, None
        self.stop, self.stop_file, self.asked_at = None, None, {}
        self.storage_back = self.nodes_back = 0
        self.struck, self.starts_after_a_stop = Counter(), 0

    def run(self):
        for self.now in range(5000):
            if event := self.events.get(self.now):
                self._strike(event)
            if self.driver and self.driver.workers:
                self._work(self.driver.workers)
            if self.driver and not self.driver.frozen:
                self._drive(self.driver)
            if ending := self._serve():
                return ending
        return None

    @property
    def storage_works(self):
        return self.now >= self.storage_back

    def _strike(self, event):
        driver = self.driver if self.driver and not self.driver.frozen else None
        workers = (
            driver.workers if driver and driver.workers and not driver.workers.ending else None
        )
        causes = {"worker dies": Cause.WORKER_LOST, "node dies": Cause.NODE_LOST}
        causes |= {"job error": Cause.JOB_ERROR}
        if event in ("stop", "force"):
            cause = Cause.FORCED if event == "force" else Cause.REQUESTED
            self.stop = strongest_stop(self.stop, cause)
            self.asked_at.setdefault(cause, self.now)
        elif event == "shutdown" and driver:
            self.stop_file = self.stop_file or Cause.SHUTDOWN
        elif event.endswith("outage") and self.now > self.storage_back:
            self.storage_back = self.now + (6 if event == "short outage" else 700)
        elif event == "nodes stay away" and workers:
            self.nodes_back, workers.ending = self.now + 900, Reason(Cause.NODE_LOST)
        elif event == "driver dies" and driver:
            self.driver, self.driver_ending = None, Reason(Cause.DRIVER_LOST)
        elif event == "driver freezes" and driver:
            driver.frozen = True
        elif event == "worker hangs" and workers:
            workers.hangs = True
        elif event in causes and workers:
            workers.ending = Reason(causes[event])
        elif event in ("node is preempted", "node comes") and workers and self._can_save(workers):
            self._leave(workers, Cause.RESIZED if event == "node comes" else Cause.NODE_LOST)
        else:
            return
        self.struck[event] += 1

    def _can_save(self, workers):
        return self.storage_works and not workers.hangs and not workers.ending

    def _leave(self, workers, cause):
        self.checkpoint, workers.saved, workers.ending = workers.done, True, Reason(cause)

    def _work(self, workers):
        if workers.ending or workers.hangs or self.now < workers.began + START_S:
            return
        if workers.validates_until is not None:
            if self.now >= workers.validates_until and self.storage_works:
                self._leave(workers, Cause.REQUESTED)
            return
        workers.done = min(workers.done + 1, WORK_S)
        if workers.done == WORK_S and self.storage_works:
            workers.ending = Reason(Cause.FINISHED)
        elif workers.done % SAVE_EVERY_S == 0 and self.storage_works:
            self.checkpoint, workers.saved = workers.done, True

    def _lasting(self, since, name, value, kind=None):
        if value is None:
            since.pop(name, None)
            return None
        if since.get(name, (None, object()))[1] != kind:
            since[name] = self.now, kind
        return Lasting(value, self.now - since[name][0])

    def _trouble(self, since):
        return self._lasting(
            since, "storage", None if self.storage_works else Reason(Cause.STORAGE)
        )

    def _drive(self, driver):
        workers, phase = driver.workers, Phase.WAITING
        if workers:
            phase = Phase.TRAINING if self.now >= workers.began + START_S else Phase.STARTING
        lacks = "too few" if self.now < self.nodes_back else None
        decision = decide(
            Observed(
                CLUSTER,
                Role.DRIVER,
                phase,
                faults=driver.faults,
                stop=self._lasting(driver.since, "stop", self.stop_file),
                ending=workers and workers.ending,
                saved_checkpoint=bool(workers and workers.saved),
                storage_trouble=self._trouble(driver.since),
                shortfall=self._lasting(driver.since, "nodes", lacks),
                had_enough_nodes=True,
            )
        )
        has_news, driver.faults = decision.faults != driver.faults, decision.faults
        if self.storage_works and (has_news or self.now % BEAT_S == 0):
            self.beat = self.now, driver.faults
            self.phase = Phase.TRAINING if phase is Phase.TRAINING else self.phase
        match decision.action:
            case Action.START:
                driver.workers = Workers(self.now, self.checkpoint)
                self.starts_after_a_stop += self.stop_file is not None
            case Action.RESTART:
                driver.workers = None
            case Action.ASK_TO_STOP:
                workers.validates_until = workers.validates_until or self.now + VALIDATION_S
            case Action.ASK_TO_STOP_NOW if self._can_save(workers):
                self._leave(workers, Cause.REQUESTED)
            case Action.END:
                self.driver, self.result = None, decision.as_result()

    def _serve(self):
        stop, works = strongest_stop(self.stop, self.stop_file), self.storage_works
        silence = self._lasting(self.since, "beat", self.beat if works else None, self.beat)
        decision = decide(
            Observed(
                CLUSTER,
                Role.LAUNCHER,
                self.phase,
                faults=max(self.losses, self.beat[1] if self.beat else 0),
                stop=self._lasting(self.since, "stop", stop, stop is Cause.FORCED),
                result=self.result,
                ending=self.driver_ending,
                silent_s=silence.seconds if silence else 0,
                storage_trouble=self._trouble(self.since),
            )
        )
        match decision.action:
            case Action.START:
                self.driver, self.phase = Driver(self.losses), Phase.STARTING
                self.beat = self.now, self.losses
                self.starts_after_a_stop += self.stop is not None
            case Action.RESTART if works:
                self.driver = self.result = self.driver_ending = self.beat = self.stop_file = None
                self.losses, self.phase = decision.faults, Phase.WAITING
            case Action.ASK_TO_STOP | Action.ASK_TO_STOP_NOW if works:
                self.stop_file = stop
            case Action.END:
                return decision
        return None


def lives(kinds, most, seeds=200):
    """Each world after its job has ended, with how it has."""
    for seed in range(seeds):
        draw = random.Random(seed)
        world = World(
            {draw.randrange(500): draw.choice(kinds) for _ in range(draw.randint(1, most))}
        )
        yield world, world.run()


def test_any_number_of_harmless_events_lets_a_job_succeed():
    for world, ending in lives(HARMLESS, most=20):
        assert (ending.state, ending.faults) == ("succeeded", 0), world.events


def test_faults_of_workers_and_drivers_draw_on_one_budget():
    states = Counter()
    for world, ending in lives(["worker dies", "driver dies", "driver freezes"], most=6):
        fails = world.struck.total() > CLUSTER.max_failures
        assert ending.state == ("failed" if fails else "succeeded"), world.events
        states[ending.state] += 1
    assert min(states["failed"], states["succeeded"]) > 20


def test_whatever_happens_a_stop_ends_the_job_in_time_and_only_a_cause_fails_it():
    endings = Counter()
    for world, ending in lives(FAULTS + HARMLESS + OTHERS, most=8, seeds=600):
        limits = {Cause.FORCED: 30, Cause.REQUESTED: CLUSTER.stop_timeout_s + 30}
        for cause, asked_at in world.asked_at.items():
            assert world.now - asked_at <= limits[cause], world.events
        assert not world.starts_after_a_stop, world.events
        if ending is None:
            assert world.driver.workers.hangs, world.events
            continue
        endings[cause := ending.reason.cause] += 1
        needs = {
            Cause.JOB_ERROR: world.struck["job error"],
            Cause.STORAGE: world.struck["long outage"],
            Cause.NO_NODES: world.struck["nodes stay away"],
            Cause.REQUESTED: world.struck["stop"],
            Cause.FORCED: world.struck["stop"] + world.struck["force"],
            Cause.FINISHED: True,
        }
        faults = sum(world.struck[name] for name in [*FAULTS, "nodes stay away"])
        assert needs.get(cause, faults > CLUSTER.max_failures), (cause, world.events)
    assert set(endings) >= set(needs)


@pytest.mark.parametrize(
    ("events", "cause", "checkpoint"),
    [
        ({100: "stop"}, Cause.REQUESTED, 91),  # although the validation would take too long
        ({100: "force"}, Cause.FORCED, 60),
        ({100: "worker hangs", 101: "stop"}, Cause.FORCED, 60),
        ({3: "stop"}, Cause.REQUESTED, 0),
        ({100: "shutdown", 101: "driver dies", 102: "stop"}, Cause.REQUESTED, 90),
        ({20: "node dies", 40: "node dies", 60: "node dies"}, Cause.NODE_LOST, 0),
        ({80: "node dies", 160: "node dies", 240: "node dies"}, Cause.FINISHED, 360),
    ],
)
def test_how_it_ends_and_what_is_saved(events, cause, checkpoint):
    world = World(events)
    assert (world.run().reason.cause, world.checkpoint) == (cause, checkpoint)


def test_a_bystander_starts_nothing():
    seen = Observed(CLUSTER, Role.BYSTANDER, Phase.TRAINING, silent_s=180)
    assert (decide(seen).action, decide(seen).state) == (Action.END, "failed")


@pytest.mark.parametrize(
    ("changes", "observed", "patience_s"),
    [
        ({}, {}, 0),
        ({"scale_up_wait_s": 600}, {}, 600),
        ({}, {"had_enough_nodes": True}, CLUSTER.timeout_s),
    ],
)
def test_how_long_a_job_waits_for_nodes(changes, observed, patience_s):
    def state_after(seconds):
        cluster, shortfall = CLUSTER.model_copy(update=changes), Lasting("too few", seconds)
        seen = Observed(cluster, Role.LAUNCHER, Phase.WAITING, shortfall=shortfall, **observed)
        return decide(seen).state

    assert (state_after(patience_s - 1), state_after(patience_s)) == ("queued", "failed")
