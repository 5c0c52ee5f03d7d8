"""Writes a run's metrics in the background, so that slow storage never holds up a step."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from gsbp_ray.runs.folder import RunFolder
from gsbp_ray.runs.periodic import periodically
from gsbp_ray.spec.decisions import Decision
from gsbp_ray.spec.records import DecisionRecord, Manifest, Metric, Progress, Run, Status, Summary

_recording: list["Recorder"] = []


def flush_recorders() -> None:
    """For a process that is about to be killed. From any thread."""
    for recorder in _recording.copy():
        recorder.flush()


def chunk_interval_s(age_s: float) -> float:
    """A young run is watched closely; an old one should not pile up small files."""
    return min(age_s / 100, 30)


class Recorder:
    def __init__(self, folder: RunFolder, run: Run, attempt: int) -> None:
        self._folder, self._attempt = folder, attempt
        self._tensorboard = run.spec.training.tensorboard
        self.stop_requested = False
        self.status = Status(launch=run.launch)
        self._adding, self._writing = threading.Lock(), threading.Lock()
        self._unwritten: list[Metric] = []
        self._decisions: list[DecisionRecord] = []
        self._written_decisions: list[DecisionRecord] = []
        self._started_from = 0, 0.0  # a step, and the seconds that it took to get there
        self._began = self._written_at = time.monotonic()

    @contextmanager
    def recording(self) -> Iterator[None]:
        _recording.append(self)
        try:
            with periodically(self._tick, 1.0):
                yield
        except BaseException:
            with suppress(OSError):  # or it would hide the first cause
                self.flush()
            raise
        else:
            self.flush()
        finally:
            _recording.remove(self)

    def begin(self, total_steps: int, resumed: Manifest | None, notice: str | None) -> None:
        if resumed:
            self._started_from = resumed.last.step, resumed.last.elapsed_s
            self.status.summary = resumed.summary
        self.status.progress = Progress(step=self._started_from[0], total_steps=total_steps)
        self.status.notice = notice
        self._folder.metrics.rewind(self._started_from[0])
        self._folder.write_status(self.status)

    def add(self, metric: Metric, decisions: Sequence[Decision] = ()) -> None:
        """`decisions` are all of the run's so far."""
        before, (first_step, earlier_s) = self.status, self._started_from
        share = (metric.step - before.progress.step) / metric.step

        def running_mean(mean: float | None, latest: float) -> float:
            return (1 - share) * (mean or 0) + share * latest

        scored = before.summary if metric.score is None else metric
        summary = Summary(
            accuracy=scored.accuracy,
            map=scored.map,
            ap50=scored.ap50,
            loss=metric.loss,
            compression_ratio=metric.compression_ratio,
            bytes_sent=metric.bytes_sent,
            dense_bytes=metric.dense_bytes,
            step_ms=running_mean(before.summary.step_ms, metric.step_ms),
            busy_ms=running_mean(before.summary.busy_ms, max(metric.worker_ms, default=0)),
        )
        total_steps = before.progress.total_steps or metric.step
        pace = (metric.elapsed_s - earlier_s) / (metric.step - first_step)
        eta_s = pace * (total_steps - metric.step)
        progress = Progress(step=metric.step, total_steps=total_steps, eta_s=eta_s)
        with self._adding:
            self._unwritten.append(metric)
            self._decisions = [DecisionRecord(**d) for d in decisions if d["step"] <= metric.step]
            self.status = before.model_copy(update={"progress": progress, "summary": summary})

    def flush(self) -> None:
        with self._writing:
            with self._adding:
                metrics, status, decisions = list(self._unwritten), self.status, self._decisions
            if not metrics:
                return
            self._folder.write_status(status)
            if decisions and decisions != self._written_decisions:
                self._folder.write_decisions(decisions)
                self._written_decisions = decisions
            self._folder.metrics.add(self._attempt, metrics)
            del self._unwritten[: len(metrics)]
            self._written_at = time.monotonic()
            if self._tensorboard:
                from gsbp_ray.runs.tensorboard import add_events  # slow to import

                add_events(self._folder.files, metrics)

    def _tick(self) -> None:
        self.stop_requested = self._folder.stop_reason() is not None
        if time.monotonic() - self._written_at >= chunk_interval_s(self._written_at - self._began):
            self.flush()
