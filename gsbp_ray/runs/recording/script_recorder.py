"""Stores what a script reports, as the metrics of its run."""

from gsbp_ray.records.reports import RunningScript, ScriptRecord
from gsbp_ray.records.run import Metric, Status, Summary
from gsbp_ray.runs.launch import Launch
from gsbp_ray.runs.recording.recorder import Recorder
from gsbp_ray.spec.decisions import Decision
from gsbp_ray.spec.tasks import SCRIPT_SCORE

# A comparison looks for this in a job's notice.
FOREIGN_CHECKPOINT = "the script continued from a checkpoint that is not this job's"


class ScriptRecorder(Recorder):
    def __init__(self, launch: Launch, attempt: int) -> None:
        super().__init__(launch, attempt)
        self._spec = launch.run.spec
        self._all_decisions: list[Decision] = []
        self._earlier_s: float | None = None  # that earlier attempts took to where this began

    def begin_script(self) -> None:
        """It stays where it was, until the script says from which step it goes on."""
        earlier = self._outage.retry(self._folder.read_status) or Status()
        self.status.progress, self.status.summary = earlier.progress, earlier.summary
        self._outage.retry(lambda: self._folder.write_status(self.status))

    def note_settings(self, script: RunningScript) -> None:
        own, asked = script.compression, self._spec.compression
        if script.ratio and (own.method, own.ratio) != (asked.method, asked.ratio):
            self.notify(
                f"the script asks for {own.method} with the ratio {own.ratio}, and not for the "
                "spec's compression; script.overrule_compression would overrule that"
            )

    def add_record(self, record: ScriptRecord) -> None:
        """One that has come before is passed over."""
        figures = {name: value for name, value in record.figures.items() if value is not None}
        score_name = self._spec.script.score if self._spec.script else None
        scores = {SCRIPT_SCORE: figures[score_name]} if score_name in figures else {}
        if not record.step:
            if not self.status.progress.step:
                self._change_summary(initial_scores=scores, logged=figures)
            return
        if self._earlier_s is None:
            self._go_on_after(max(record.step - record.steps, 0), record.elapsed_s)
        if record.step <= self.status.progress.step:
            return
        self.status.progress.total_steps = record.total_steps
        self._all_decisions += [
            Decision(**each.model_dump())  # type: ignore[typeddict-item]
            for each in record.decisions
            if each.step > max((known["step"] for known in self._all_decisions), default=0)
        ]
        self.add(self._metric_of(record, figures, scores), self._all_decisions)
        if lost := record.figures.keys() - figures.keys():
            summary = self.status.summary
            logged = {name: value for name, value in summary.logged.items() if name not in lost}
            self._change_summary(logged=logged, scores={} if score_name in lost else summary.scores)
            if self.status.notice != FOREIGN_CHECKPOINT:
                names = " and ".join(sorted(lost))[:300]
                self.notify(f"the script's {names} was not finite at step {record.step:,}")

    def _go_on_after(self, step: int, elapsed_s: float) -> None:
        self._outage.retry(lambda: self._folder.metrics.rewind(step))
        kept = [m for m in self._outage.retry(self._folder.metrics.overview) if m.step <= step]
        if step and not self._attempt and not self._launch.run.is_reported:
            self.notify(FOREIGN_CHECKPOINT)
        # A script's own clock goes on where only its reports were interrupted.
        self._earlier_s = kept[-1].elapsed_s if kept and not self._launch.run.is_reported else 0
        if step and self._launch.run.is_reported:
            earlier = self._outage.retry(self._folder.read_decisions)
            self._all_decisions = [Decision(**each.model_dump()) for each in earlier]  # type: ignore[typeddict-item]
        if not step and self.status.progress.step:
            self.status.summary = Summary(initial_scores=self.status.summary.initial_scores)
        self._started_from = step, self._earlier_s + elapsed_s
        self.status.progress.step = step

    def _metric_of(
        self, record: ScriptRecord, figures: dict[str, float], scores: dict[str, float]
    ) -> Metric:
        step_ms, codec_ms, wait_ms = (
            1000 * seconds / max(record.steps, 1)
            for seconds in (record.step_seconds, record.codec_seconds, record.wait_seconds)
        )
        in_force = [dict(each) for each in self._all_decisions if each["step"] <= record.step]
        known = {"step", "bytes_sent", "dense_bytes", "other_bytes", "replicas"}
        return Metric(
            **(in_force[-1] if in_force else {}) | record.model_dump(include=known),
            loss=figures.get("loss"),
            epoch=figures.get("epoch"),
            logged={
                name: value for name, value in figures.items() if name not in ("loss", "epoch")
            },
            lr=None,
            residual_norm=None,
            scores=scores,
            elapsed_s=(self._earlier_s or 0) + record.elapsed_s,
            compression_ratio=record.dense_bytes / record.bytes_sent if record.bytes_sent else None,
            step_ms=step_ms,
            data_ms=0,
            compute_ms=max(step_ms - codec_ms - wait_ms, 0),
            codec_ms=codec_ms,
            wait_ms=wait_ms,
            worker_ms=[round(max(step_ms - wait_ms, 0), 2)],
        )

    def _change_summary(self, **changes: object) -> None:
        with self._adding:
            summary = self.status.summary.model_copy(update=changes)
            self.status = self.status.model_copy(update={"summary": summary})
