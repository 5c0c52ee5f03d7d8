"""The one owner of a job's life: a pure function from what was observed to what comes next.

A job is a series of launches, each with one driver, and a launch is a series of attempts, each with
one group of workers. The driver asks `decide` about its attempts, and the service or `gsbp train`
asks it about the launches. They only observe and act; every rule and time limit is here.
"""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Generic, NamedTuple, TypeVar

from gsbp_ray.records.causes import STOPS, Cause, Reason, storage_failure
from gsbp_ray.records.run import Result, State
from gsbp_ray.spec.job import ClusterSpec

# A driver that has been silent for this long is taken for dead.
SILENCE_LIMIT_S = 180
# Ray kills a driver seconds after its SIGTERM, so after one a shorter silence is enough.
SILENCE_AFTER_SIGNAL_S = 30
# A driver that is overdue with a stop gets this long to end itself, if the word can reach it.
DRIVER_GRACE_S = 15

Value = TypeVar("Value")


class Lasting(NamedTuple, Generic[Value]):
    value: Value
    seconds: float = 0


class Role(Enum):
    DRIVER = auto()  # starts attempts
    LAUNCHER = auto()  # starts launches
    BYSTANDER = auto()  # has found the run in the storage, and starts nothing


class Phase(Enum):
    """Of the launch or the attempt that is being watched."""

    WAITING = auto()
    STARTING = auto()
    TRAINING = auto()


class Action(Enum):
    NONE = auto()
    START = auto()
    ASK_TO_STOP = auto()
    ASK_TO_STOP_NOW = auto()
    RESTART = auto()  # end what is left of the launch or the attempt, and wait to start the next
    END = auto()  # end what is left of it, and with that the job


@dataclass(frozen=True)
class Observed:
    cluster: ClusterSpec
    role: Role
    phase: Phase
    # Those that count against `max_failures`, since the job was submitted or last resumed.
    faults: int = 0
    stop: Lasting[Cause] | None = None
    # What a driver has written as its launch's result.
    result: Result | None = None
    # Why the launch or the attempt has ended, and whether it had saved a checkpoint.
    ending: Reason | None = None
    saved_checkpoint: bool = False
    silent_s: float = 0
    storage_trouble: Lasting[Reason] | None = None
    # What is in the way of a start, and will pass.
    waiting: Reason | None = None
    # What the cluster lacks for this job even when it is idle.
    shortfall: Lasting[str] | None = None
    had_enough_nodes: bool = False
    nodes_are_joining: bool = False
    last_fault: str | None = None


@dataclass(frozen=True)
class Decision:
    action: Action
    state: State
    reason: Reason | None
    faults: int

    def as_result(self) -> Result:
        """Of a decision to end."""
        cause, text = self.reason or (None, None)
        return Result.model_validate({"state": self.state, "cause": cause, "reason": text})


_STATES: dict[Phase, State] = {
    Phase.WAITING: "queued",
    Phase.STARTING: "starting",
    Phase.TRAINING: "running",
}
_HOPELESS = Cause.JOB_ERROR, Cause.NO_NODES, Cause.STORAGE, Cause.DAMAGED


def decide(seen: Observed) -> Decision:
    if result := seen.result:
        if result.cause is Cause.SHUTDOWN:
            return _after(_stopped(Cause.SHUTDOWN), seen)
        reason = Reason(result.cause, result.reason)
        return Decision(Action.END, result.state, reason, seen.faults)
    if ending := _known_ending(seen) or _overdue_stop(seen) or _lost_patience(seen):
        return _after(ending, seen)
    waiting = _what_it_waits_for(seen)
    if seen.stop:
        action = Action.ASK_TO_STOP if _has_time_to_validate(seen) else Action.ASK_TO_STOP_NOW
    else:
        action = Action.START if seen.phase is Phase.WAITING and not waiting else Action.NONE
    return Decision(action, _STATES[seen.phase], waiting, seen.faults)


def _after(ending: Reason, seen: Observed) -> Decision:
    faults = seen.faults
    if ending.cause is Cause.FINISHED:
        return Decision(Action.END, "succeeded", ending, faults)
    if ending.cause in _HOPELESS:
        return Decision(Action.END, "failed", ending, faults)
    if seen.stop and ending.cause is not Cause.FORCED:
        ending = _stopped(seen.stop.value)
    if ending.cause is Cause.SHUTDOWN and seen.role is Role.LAUNCHER:
        return Decision(Action.RESTART, "queued", ending, faults)
    if ending.cause in STOPS:
        return Decision(Action.END, "stopped", ending, faults)
    # Nodes may come and go without limit, as long as the job gets further each time.
    faults += not (ending.cause in (Cause.RESIZED, Cause.NODE_LOST) and seen.saved_checkpoint)
    if faults > seen.cluster.max_failures or seen.role is Role.BYSTANDER:
        return Decision(Action.END, "failed", ending, faults)
    return Decision(Action.RESTART, "queued", ending, faults)


def _known_ending(seen: Observed) -> Reason | None:
    trouble = seen.storage_trouble
    if trouble and seen.role is not Role.DRIVER and not _has_lasted_too_long(trouble, seen):
        return None  # the launch may have left a result, which cannot be read just now
    return seen.ending


def _overdue_stop(seen: Observed) -> Reason | None:
    if not seen.stop:
        return None
    (cause, seconds), limit_s = seen.stop, seen.cluster.stop_timeout_s
    if seen.phase is Phase.WAITING or (seen.waiting and seen.waiting.cause is Cause.NO_DRIVER):
        return _stopped(cause)
    if seen.role is not Role.DRIVER and not (cause is Cause.FORCED and seen.storage_trouble):
        seconds -= DRIVER_GRACE_S
    if cause is Cause.FORCED or seen.phase is Phase.STARTING:  # nothing is to be saved
        return _stopped(cause) if seconds >= 0 else None
    if seconds < limit_s:
        return None
    if cause is Cause.SHUTDOWN:
        return _stopped(cause)
    return Reason(Cause.FORCED, f"stopped by force, as it had not stopped within {limit_s:g} s")


def _lost_patience(seen: Observed) -> Reason | None:
    cluster = seen.cluster
    if (trouble := seen.storage_trouble) and _has_lasted_too_long(trouble, seen):
        if trouble.value.cause is Cause.DAMAGED:
            return trouble.value
        if seen.role is Role.DRIVER:  # where it fails only for the service, the job may be well
            return storage_failure(trouble.value.text, cluster.storage_timeout_s)
    signalled = seen.stop and seen.stop.value is Cause.TERMINATED
    if seen.silent_s >= (limit_s := SILENCE_AFTER_SIGNAL_S if signalled else SILENCE_LIMIT_S):
        return Reason(Cause.DRIVER_LOST, f"the job's driver gave no sign of life for {limit_s} s")
    patience_s = max(cluster.scale_up_wait_s, cluster.timeout_s * seen.had_enough_nodes)
    if seen.shortfall and seen.shortfall.seconds >= patience_s and not seen.nodes_are_joining:
        lost = "a node was lost: " * seen.had_enough_nodes
        earlier = f". Before that, {seen.last_fault}" if seen.last_fault else ""
        return Reason(Cause.NO_NODES, f"{lost}{seen.shortfall.value}{earlier}")
    return None


def _what_it_waits_for(seen: Observed) -> Reason | None:
    if seen.shortfall:
        return Reason(Cause.NO_NODES, f"waiting for nodes: {seen.shortfall.value}")
    if seen.storage_trouble:
        cause, text = seen.storage_trouble.value
        return Reason(cause, f"waiting for the storage: {text}")
    return seen.waiting


def _has_time_to_validate(seen: Observed) -> bool:
    """The second half of the time limit is kept for the checkpoint."""
    assert seen.stop
    cause, seconds = seen.stop
    return cause is Cause.REQUESTED and seconds < seen.cluster.stop_timeout_s / 2


def _has_lasted_too_long(trouble: Lasting[Reason], seen: Observed) -> bool:
    return trouble.seconds >= seen.cluster.storage_timeout_s


def _stopped(cause: Cause) -> Reason:
    return Reason(cause, STOPS[cause])
