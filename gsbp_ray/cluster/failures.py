"""Finds the real cause among the errors of a failed attempt."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from ray.train import ControllerError, TrainingFailedError, WorkerGroupError, get_context
from ray.train.v2.api.exceptions import PreemptionError

from gsbp_ray.cluster.ray_internals import as_raised, why_unhealthy
from gsbp_ray.errors import ExchangeError, NonFiniteError, RankMismatchError, SetupError
from gsbp_ray.records.causes import Cause, Reason
from gsbp_ray.runs.recording.log_capture import log_to_stderr
from gsbp_ray.runs.store.outage import StorageTimeoutError
from gsbp_ray.spec.sites import REMOVED
from gsbp_ray.workloads.data.decoding import with_advice

# Ray's memory monitor has no error class that survives Ray Train's wrapping.
_KILLED_FOR_MEMORY = "running low on memory"
_OUT_OF_MEMORY = "can't allocate memory", "out of memory"
# By name, as the driver does without torch. Libraries raise plain RuntimeErrors with these words.
_DEVICE_ERRORS = "AcceleratorError", "DistBackendError", "DistNetworkError", "DistStoreError"
_DEVICE_WORDS = "CUDA error", "NCCL error", "CUDNN_STATUS_", "Triton Error [CUDA]"
# A kernel's own check, as of a label out of range, would fail again.
_KERNEL_ASSERTION = "device-side assert"


class WorkerError(Exception):
    """A worker failed on its own. It carries only a `Reason`, which always pickles."""

    @classmethod
    def of(cls, error: Exception, rank: int) -> "WorkerError":
        if str(error) == REMOVED:
            return cls(Cause.REQUESTED, REMOVED)
        is_of_the_device = names_a_device_error(f"{type(error).__name__}: {error}")
        cause = Cause.WORKER_LOST if is_of_the_device else Cause.JOB_ERROR
        if isinstance(error, StorageTimeoutError):
            cause = Cause.STORAGE
        return cls(*Reason(cause, explain(error, f"on rank {rank}")))

    def __str__(self) -> str:
        return self.args[1]


@contextmanager
def on_a_worker() -> Iterator[None]:
    """Sends the log to the job's, and turns the worker's own errors into a `WorkerError`."""
    log_to_stderr()
    try:
        yield
    except (ExchangeError, WorkerError):
        raise
    except Exception as error:
        raise WorkerError.of(error, get_context().get_world_rank()) from error


def explain(error: BaseException, where: str) -> str:
    if isinstance(error, SetupError | NonFiniteError | RankMismatchError | StorageTimeoutError):
        return with_advice(error)
    if _is_out_of_memory(error):
        return f"out of memory {where}; a lower training.batch_size usually helps ({error})"
    return f"{type(error).__name__} {where}: {error}"


def diagnose(error: TrainingFailedError) -> Reason:
    if isinstance(error, PreemptionError):
        return Reason(Cause.NODE_LOST, "a node was preempted")
    if isinstance(error, WorkerGroupError):
        return _diagnose_workers(error.worker_failures)
    cause = error.controller_failure if isinstance(error, ControllerError) else error
    last_line = str(cause).strip().rpartition("\n")[2]
    return Reason(Cause.WORKER_LOST, f"Ray Train could not run the workers: {last_line}")


def _diagnose_workers(worker_errors: Mapping[int, BaseException]) -> Reason:
    """When one worker fails, its peers lose it: their errors are only echoes."""
    errors = {rank: as_raised(e) for rank, e in sorted(worker_errors.items())}
    for rank, error in errors.items():
        if cause := why_unhealthy(error):
            if _KILLED_FOR_MEMORY in str(cause):
                reason = f"out of memory: Ray ended rank {rank}, as its node was running out"
                return Reason(Cause.JOB_ERROR, reason)
            reason = f"rank {rank} died or did not answer; the log has Ray's account"
            return Reason(Cause.WORKER_LOST, reason)
    # A failing GPU may send anything, so what its peers then say of the job is an echo too.
    if own := [Reason(*error.args) for error in errors.values() if isinstance(error, WorkerError)]:
        return max(own, key=lambda reason: reason.cause is Cause.WORKER_LOST)
    # Its first sentence: the advice after that is for users' own scripts.
    return Reason(Cause.WORKER_LOST, str(next(iter(errors.values()))).partition(". ")[0])


def names_a_device_error(line: str) -> bool:
    """`line` is the last of a traceback."""
    is_own_fault = any(w in line for w in (*_OUT_OF_MEMORY, "MemoryError", _KERNEL_ASSERTION))
    return not is_own_fault and any(words in line for words in (*_DEVICE_ERRORS, *_DEVICE_WORDS))


def _is_out_of_memory(error: BaseException) -> bool:
    named = type(error).__name__ in ("MemoryError", "OutOfMemoryError")
    return named or any(words in str(error) for words in _OUT_OF_MEMORY)
