"""Writes a run's metrics and models in the background, so that no step waits for the storage."""

import logging
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from gsbp_ray.records.causes import Cause
from gsbp_ray.records.data_report import DataReport
from gsbp_ray.records.file_bytes import Content
from gsbp_ray.records.run import (
    DecisionRecord,
    Layer,
    Manifest,
    Metric,
    Pace,
    Progress,
    Status,
    Summary,
    WhichModel,
)
from gsbp_ray.records.split_record import SplitRecord
from gsbp_ray.runs.launch import Launch, ReplacedError
from gsbp_ray.runs.periodic import periodically
from gsbp_ray.runs.store.outage import Outage, StorageTimeoutError
from gsbp_ray.spec.decisions import Decision, RoundPlan

logger = logging.getLogger(__name__)

_recording: list["Recorder"] = []


def flush_recorders() -> None:
    """For a process that is about to be killed. From any thread."""
    for recorder in _recording.copy():
        recorder.flush()


def chunk_interval_s(age_s: float, least_s: float) -> float:
    """A young run is watched closely; an old one should not pile up small files."""
    return min(max(age_s / 100, least_s), 30)


class Recorder:
    def __init__(self, launch: Launch, attempt: int) -> None:
        self._launch, self._folder, self._attempt = launch, launch.folder, attempt
        self._tensorboard = launch.run.spec.training.tensorboard
        self._outage = Outage("write the metrics", launch.run.spec.cluster.storage_timeout_s)
        self._failure: Exception | None = None
        self.status = self._written_status = Status(launch=launch.run.launch, attempt=attempt)
        self._adding, self._writing = threading.Lock(), threading.Lock()
        self._unwritten: list[Metric] = []
        self._unplotted: list[Metric] = []
        self._models: dict[WhichModel, Content] = {}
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
            with suppress(OSError, ReplacedError):  # or it would hide the first cause
                self.flush()
            raise
        else:
            self._outage.retry(self.flush)
        finally:
            _recording.remove(self)

    def begin(
        self, total_steps: int, layers: list[Layer], resumed: Manifest | None, notice: str | None
    ) -> None:
        if resumed:
            self._started_from = resumed.last.step, resumed.last.elapsed_s
            self.status.summary = resumed.summary
        self.status.progress = Progress(step=self._started_from[0], total_steps=total_steps)
        self.status.notice = notice

        def write() -> None:
            self._launch.require_current()
            self._folder.metrics.rewind(self._started_from[0])
            self._folder.write_layers(layers)
            self._folder.write_status(self.status)

        self._outage.retry(write)

    def skip_to(self, step: int) -> None:
        """Other sites have brought the run this far."""
        self._started_from, self.status.progress.step = (step, self._started_from[1]), step

    def describe(
        self, data: DataReport, split: SplitRecord, model_files: Mapping[str, bytes]
    ) -> None:
        """What does not change while the workers train."""

        def write() -> None:
            self._launch.require_current()
            self._folder.write_split(split)
            # The driver's check is more thorough, but the data may have changed since.
            if not (checked := self._folder.read_data_report()) or not checked.covers(data):
                self._folder.write_data_report(data)
            self._folder.write_model_files(model_files)

        self._outage.retry(write)

    def notify(self, notice: str) -> None:
        with self._adding:
            self.status = self.status.model_copy(update={"notice": notice})

    def add(self, metric: Metric, decisions: Sequence[Decision] = ()) -> None:
        """`decisions` are all of the run's so far. The step that it resumed from may come again."""
        if self._failure:
            raise self._failure
        before = self.status
        in_force = [DecisionRecord(**d) for d in decisions if d["step"] <= metric.step]
        for new in in_force[1:]:
            if new.step > before.progress.step:
                logger.info(f"From step {new.step} on: {RoundPlan.of(dict(new))}. {new.reason}")
        summary = _summary(before, metric)
        if metric.step > before.progress.step > self._started_from[0]:
            summary.steady = _with_record(
                summary.steady, metric, metric.step - before.progress.step
            )
        changes = {"progress": self._progress(metric), "summary": summary}
        with self._adding:
            self._unwritten.append(metric)
            self._decisions, self.status = in_force, before.model_copy(update=changes)

    def add_model(self, which: WhichModel, content: Content) -> None:
        with self._adding:
            self._models[which] = content

    def flush(self) -> None:
        """What an `OSError` leaves unwritten stays for the next call."""
        with self._writing:
            with self._adding:
                metrics, models = list(self._unwritten), dict(self._models)
                status, decisions = self.status, self._decisions
            if not (metrics or models or self._unplotted or status is not self._written_status):
                return
            self._launch.require_current()
            self._write_models(models)
            if self._is_forced_to_stop():  # an error, or a checkpoint would follow these records
                raise ReplacedError("the job has been stopped by force")
            if decisions and decisions != self._written_decisions:
                self._folder.write_decisions(decisions)
                self._written_decisions = decisions
            if metrics:
                self._folder.metrics.add(self._attempt, metrics)
                del self._unwritten[: len(metrics)]
                self._unplotted += metrics * self._tensorboard
            # After the rest, which readers fetch when they see this change.
            self._folder.write_status(status)
            self._written_status, self._written_at = status, time.monotonic()
            if self._unplotted:
                from gsbp_ray.runs.recording.tensorboard import add_events  # slow to import

                add_events(self._folder.files, self._unplotted)
                self._unplotted = []

    def _is_forced_to_stop(self) -> bool:
        """Its workers live a moment longer, and the job's last step has been told already."""
        with suppress(ValueError):
            return bool((result := self._launch.read_result()) and result.cause is Cause.FORCED)
        return False

    def _write_models(self, models: dict[WhichModel, Content]) -> None:
        for which, content in models.items():
            self._folder.write_model(content, which)
            with self._adding:
                if self._models[which] is content:
                    del self._models[which]

    def _progress(self, metric: Metric) -> Progress:
        (first_step, earlier_s), total = self._started_from, self.status.progress.total_steps
        if metric.step == first_step or not total:
            return Progress(
                step=metric.step, total_steps=total, eta_s=0 if total == first_step else None
            )
        pace = (metric.elapsed_s - earlier_s) / (metric.step - first_step)
        return Progress(
            step=metric.step, total_steps=total, eta_s=max(pace * (total - metric.step), 0)
        )

    def _tick(self) -> None:
        age_s, least_s = self._written_at - self._began, self._folder.files.poll_interval_s
        if self._models or time.monotonic() - self._written_at >= chunk_interval_s(age_s, least_s):
            try:
                self._outage.attempt(self.flush)
            except (StorageTimeoutError, ReplacedError) as error:
                self._failure = error


def _summary(before: Status, metric: Metric) -> Summary:
    share = (metric.step - before.progress.step) / metric.step

    def running_mean(mean: float | None, latest: float) -> float:
        return latest if mean is None else (1 - share) * mean + share * latest

    step_ms = running_mean(before.summary.step_ms, metric.step_ms)
    return Summary(
        scores=metric.scores or before.summary.scores,
        initial_scores=before.summary.initial_scores,
        logged=before.summary.logged | metric.logged,
        loss=before.summary.loss if metric.loss is None else metric.loss,
        replicas=metric.replicas,
        steady=before.summary.steady,
        compression_ratio=metric.compression_ratio,
        bytes_sent=metric.bytes_sent,
        other_bytes=metric.other_bytes,
        dense_bytes=metric.dense_bytes,
        step_ms=step_ms,
        data_ms=running_mean(before.summary.data_ms, metric.data_ms),
        wait_ms=running_mean(before.summary.wait_ms, metric.wait_ms),
        tokens_per_s=metric.tokens_per_s and metric.tokens_per_s * metric.step_ms / step_ms,
        busy_ms=running_mean(before.summary.busy_ms, max(metric.worker_ms, default=0)),
    )


def _with_record(pace: Pace | None, metric: Metric, steps: int) -> Pace:
    pace = pace or Pace(steps=0, step_ms=0, busy_ms=0)
    share, busy_ms = steps / (pace.steps + steps), max(metric.worker_ms, default=0)
    return Pace(
        steps=pace.steps + steps,
        step_ms=pace.step_ms + share * (metric.step_ms - pace.step_ms),
        busy_ms=pace.busy_ms + share * (busy_ms - pace.busy_ms),
    )
