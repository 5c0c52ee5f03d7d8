"""`gsbp_ray.log`, and what optimizers and adapters report by themselves. None of it raises."""

import atexit
import numbers
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from gsbp_ray.script import summary
from gsbp_ray.script.job import ScriptJob
from gsbp_ray.script.report_pipe import ReportPipe, warn_once
from gsbp_ray.script.step_log import LONGEST_NAME, StepLog

_LOSS_NAMES = "loss", "train_loss", "train/loss", "train_loss_step"


class _Reporter:
    def __init__(self, job: ScriptJob) -> None:
        self.pipe, self.pid = ReportPipe(job.report_pipe), os.getpid()
        self.steps = StepLog(self.pipe.send, job.log_every_steps, job.score)
        self.lock = threading.RLock()
        self.pauses = 0
        self.describe({"method": "dense"})
        atexit.register(self._close)

    def describe(self, settings: Mapping[str, Any]) -> None:
        script = {"path": os.path.abspath(sys.argv[0]), "workers": _place()[1], **settings}
        self.pipe.send({"script": script})

    def _close(self) -> None:
        if self.pid == os.getpid():
            with _guarded():
                self.steps.close()
            error = getattr(sys, "last_value", None)
            self.pipe.send({"ending": {"error": error and f"{type(error).__name__}: {error}"}})
            self.pipe.close()


_reporter: _Reporter | None = None
_is_off = False
_loss: Any = None


def log(
    named: Mapping[str, Any] | None = None,
    /,
    *,
    step: int | None = None,
    total_steps: int | None = None,
    **figures: Any,
) -> None:
    """Show figures of your own on the dashboard, at the optimizer's current step.

    Outside a job it needs `GSBP_STORAGE` or `GSBP_URL`, but a hub shows the `loss` in any case.
    Only rank 0's calls count. It neither waits nor raises. A figure that comes in every step is
    shown as its mean over ten steps.

    Args:
        named: Figures as a mapping, for names such as "train/loss".
        step: Counts only in a script without a compressed optimizer. There the default is one
            step further whenever a name comes again. It may start again in each epoch.
        total_steps: The run's length, for the progress bar.
        **figures: Numbers, or tensors of one element. `loss` is the training loss.

    Example:
        gsbp_ray.log(loss=loss, accuracy=0.93)
    """
    with _guarded(), _reporting() as reporter:
        note_loss(figures := {**(named or {}), **figures})
        if reporter:
            for name in figures.keys() - _numbers_among(figures).keys():
                warn_once(
                    f"log() leaves out {name!r}: a figure is a single number, with a printable "
                    f"name of up to {LONGEST_NAME} characters"
                )
            pass_on(figures, step, total_steps)


def pass_on(figures: Mapping[str, Any], step: Any = None, total_steps: Any = None) -> None:
    """What a trainer logs, which may hold other things than numbers."""
    with _guarded(), _reporting() as reporter:
        note_loss(figures)
        if reporter:
            if total_steps and 0 < total_steps < 2**53:
                reporter.steps.total_steps = int(total_steps)
            # A copy, since the script may go on to change a tensor.
            copies = {
                name: value.detach().clone() if hasattr(value, "detach") else float(value)
                for name, value in _numbers_among(figures).items()
            }
            reporter.steps.log(copies, None if step is None else int(step))


def note_loss(figures: Mapping[str, Any]) -> None:
    """For a hub's status."""
    global _loss
    given = _numbers_among({name: figures[name] for name in _LOSS_NAMES if name in figures})
    for loss in list(given.values())[:1]:
        _loss = loss.detach() if hasattr(loss, "detach") else loss


def take_loss() -> float | None:
    """The last that was logged, if any was since the last call."""
    global _loss
    loss, _loss = _loss, None
    return None if loss is None else float(loss)


def add_exchange(owner: Any, settings: Any, what: str) -> None:
    """A new optimizer or hook, and a sentence on `what` it does."""
    summary.add(owner, what, is_rank_0=_place()[0] == 0)
    with _guarded(), _reporting() as reporter:
        if reporter:
            if not reporter.steps.has_exchange:
                method = settings.method
                name = (
                    method if isinstance(method, str) else f"{method.__module__}:{method.__name__}"
                )
                plan = {key: settings.given()[key] for key in ("ratio", "every", "delay")}
                plan["ratio"] = plan["ratio"] or settings.budget_ratio
                reporter.describe({"method": name, **plan})
            reporter.steps.add_exchange(owner)


def note_step(owner: Any, steps: int) -> None:
    if _reporter:
        with _guarded(), _reporting() as reporter:
            if reporter:
                reporter.steps.note_step(owner, steps)


def drop_exchange(owner: Any, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
    """From a finalizer, which may run in any thread and so takes no lock."""
    if is_finalizing():  # an argument, since Python may have cleared this module already
        return
    summary.drop(owner)
    if _reporter and _reporter.pid == os.getpid():
        with _guarded():
            _reporter.steps.drop_exchange(owner)


@contextmanager
def outside_steps() -> Iterator[None]:
    """The time inside is no step's."""
    if not (reporter := _reporter):
        yield
        return
    began, reporter.pauses = time.perf_counter(), reporter.pauses + 1
    try:
        yield
    finally:
        reporter.pauses -= 1
        if not reporter.pauses:
            reporter.steps.leave_out(time.perf_counter() - began)


def turn_off() -> None:
    """For a built-in task, which keeps its own records."""
    global _is_off
    _is_off = True


@contextmanager
def _guarded() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        warn_once(f"a figure was not reported: {error}")


@contextmanager
def _reporting() -> Iterator[_Reporter | None]:
    global _reporter
    if _reporter is None and not _is_off and _place()[0] == 0:
        job = ScriptJob.current()
        if job.report_pipe or any(map(os.environ.get, ("GSBP_STORAGE", "GSBP_URL"))):
            _reporter = _Reporter(job)
    if _reporter is None or _reporter.pid != os.getpid():  # as in a loader's process
        yield None
        return
    with _reporter.lock:
        yield _reporter


def _place() -> tuple[int, int]:
    """The rank and the number of ranks."""
    dist = sys.modules.get("torch.distributed")
    if dist and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    rank = next(filter(None, map(os.environ.get, ("RANK", "SLURM_PROCID", "LOCAL_RANK"))), 0)
    return int(rank), int(os.environ.get("WORLD_SIZE", 1))


def _numbers_among(figures: Mapping[str, Any]) -> dict[str, Any]:
    def is_number(value: Any) -> bool:
        if hasattr(value, "detach"):
            return value.numel() == 1 and not value.is_complex()
        return isinstance(value, numbers.Real) or getattr(value, "shape", None) == ()

    return {
        name: value
        for name, value in figures.items()
        if isinstance(name, str) and name.isprintable() and 0 < len(name) <= LONGEST_NAME
        if is_number(value)
    }
