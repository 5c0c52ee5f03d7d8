"""What a script reports of its training, to its job or to a service."""

import posixpath
from typing import Annotated

from pydantic import Field, field_validator

from gsbp_ray.spec.fields import Line, Number, Ratio, Section, Whole
from gsbp_ray.spec.job import MAX_WORKERS, CompressionSpec, DecisionSpec, JobSpec

Count = Annotated[Whole, Field(ge=0, lt=2**63)]
Step = Annotated[Whole, Field(ge=0, lt=10**10)]
Seconds = Annotated[Number, Field(ge=0, le=1e9)]
FigureName = Annotated[Line, Field(max_length=100)]


class ReportedDecision(DecisionSpec):
    # It begins with a letter, so that no spreadsheet takes it for a formula.
    reason: Line = Field(max_length=500, pattern=r"^\w")


class ScriptRecord(Section):
    """Of the `steps` up to `step`. Bytes are totals of the run, and times are of those steps."""

    step: Step
    steps: Step
    total_steps: Count | None = None
    elapsed_s: Seconds  # since the script's start
    step_seconds: Seconds
    codec_seconds: Seconds = 0
    wait_seconds: Seconds = 0
    bytes_sent: Count = 0
    dense_bytes: Count = 0
    other_bytes: Count = 0
    replicas: Whole | None = Field(None, ge=0, le=2**20)
    # Those that are new since the last record.
    decisions: list[ReportedDecision] = Field([])
    # Null stands for a value that is not finite.
    figures: dict[FigureName, Number | None] = Field({}, max_length=64)


class RunningScript(Section):
    """Without its arguments, which may hold secrets."""

    path: Line = Field(max_length=1024)
    workers: Whole = Field(1, ge=1, le=MAX_WORKERS)
    method: Line = Field("dense", max_length=200)
    ratio: Ratio | None = None
    every: Whole | None = None
    delay: Whole | None = None

    @property
    def compression(self) -> CompressionSpec:
        plan = self.model_dump(include={"method", "ratio", "every", "delay"}, exclude_none=True)
        return CompressionSpec(**plan)

    def as_spec(self) -> JobSpec:
        sections = {
            "name": posixpath.basename(self.path)[:200] or "script",
            "script": {"path": self.path},
            "cluster": {"workers": self.workers},
        }
        return JobSpec.model_validate(sections | {"compression": self.compression})


class Ending(Section):
    error: str | None = None

    @field_validator("error")
    @classmethod
    def _shortened(cls, error: str | None) -> str | None:
        return error and "".join(c if c.isprintable() else " " for c in error[:1000])


class Report(Section):
    """From a script that runs outside any job. Sending one twice does no harm."""

    # Until the service has answered one, and so has made the run.
    script: RunningScript | None = None
    records: list[ScriptRecord] = Field([], max_length=1000)
    ending: Ending | None = None

    @field_validator("script")
    @classmethod
    def _makes_a_spec(cls, script: RunningScript | None) -> RunningScript | None:
        if script:
            script.as_spec()
        return script
