"""Why a job waits, stops, restarts or ends."""

from enum import IntEnum, StrEnum
from typing import NamedTuple


class Cause(StrEnum):
    """A job waits for queue, no_room, no_nodes, no_ray, no_driver, storage or damaged. It succeeds
    as finished, and stops as requested, forced, terminated or shutdown. It fails with job_error,
    no_nodes, storage, damaged, or the last of too many faults."""

    # What a job waits for. It fails with one of the last two if the wait is too long.
    QUEUE = "queue"
    NO_RAY = "no_ray"
    NO_DRIVER = "no_driver"
    NO_ROOM = "no_room"
    NO_NODES = "no_nodes"
    STORAGE = "storage"
    # Stops.
    SHUTDOWN = "shutdown"
    REQUESTED = "requested"
    TERMINATED = "terminated"
    FORCED = "forced"
    # After these, a job continues from its last checkpoint.
    RESIZED = "resized"
    NODE_LOST = "node_lost"
    WORKER_LOST = "worker_lost"
    DRIVER_LOST = "driver_lost"
    # After these, it does not.
    FINISHED = "finished"
    JOB_ERROR = "job_error"
    DAMAGED = "damaged"


class Reason(NamedTuple):
    cause: Cause
    text: str | None = None


# Each overrules those before it. A run's `stop` file holds these words.
STOPS = {
    Cause.SHUTDOWN: "the service was shut down",
    Cause.REQUESTED: "stopped on request",
    Cause.TERMINATED: "stopped by a signal, or through Ray",
    Cause.FORCED: "stopped by force",
}


def stop_named(text: str | None) -> Cause | None:
    return next((cause for cause, words in STOPS.items() if words == text), None)


def strongest_stop(*stops: Cause | None) -> Cause | None:
    return max(filter(None, stops), key=list(STOPS).index, default=None)


def storage_failure(error: object, limit_s: float) -> Reason:
    return Reason(Cause.STORAGE, f"the storage has failed for {limit_s:g} s: {error}")


class Interruption(IntEnum):
    """Why workers are to save a checkpoint and leave. The highest that any of them has counts."""

    NONE = 0
    RESIZE = 1
    STOP = 2  # after a validation
    PREEMPTION = 3
    STOP_NOW = 4

    @property
    def is_urgent(self) -> bool:
        """Whether it cuts a validation short."""
        return self > Interruption.STOP
