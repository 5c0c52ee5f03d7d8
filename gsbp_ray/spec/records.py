"""What a run's folder holds. docs/formats.md describes the format."""

from datetime import UTC, datetime
from typing import Any, Literal

from pydantic import BaseModel, Field, computed_field, model_validator

from gsbp_ray.spec.causes import Cause, stop_named
from gsbp_ray.spec.scores import ScoreKind
from gsbp_ray.spec.stored import StoredSpec
from gsbp_ray.spec.tasks import main_kind
from gsbp_ray.spec.upgrades import with_scores

RUN_FORMAT = 4
CHECKPOINT_FORMAT = 1
WhichModel = Literal["last", "best"]
FinalState = Literal["succeeded", "failed", "stopped"]
State = Literal["queued", "starting", "running", "succeeded", "failed", "stopped"]


def now() -> datetime:
    return datetime.now(UTC)


class Run(BaseModel):
    format: int = RUN_FORMAT
    spec: StoredSpec
    created_at: datetime = Field(default_factory=now)
    # If not null, the workers read data, or take a script, only from under these folders.
    data_roots: list[str] | None = None
    # How often the run has been handed to Ray anew; and the faults of those earlier launches,
    # since its last resume on request.
    launch: int = 0
    losses: int = 0
    # The id of the service that last queued it, if any did.
    queued_by: str | None = None
    # Whether it is a site of a job that runs elsewhere, which `gsbp join` starts.
    has_joined: bool = False
    # Whether it is a script that someone started outside any job, and that only reports.
    is_reported: bool = False


class Layer(BaseModel):
    name: str
    blocks: int


class Sampling(BaseModel):
    """What `gsbp` drew."""

    # For each layer, the share of its blocks that was sent in a step.
    draw_rates: list[float]
    # The steps since a block was last sent, over all blocks.
    median_wait: int
    p90_wait: int
    longest_wait: int


class DecisionRecord(BaseModel):
    """The ratio, the period and the delay that `gsbp` had from `step` on."""

    step: int
    ratio: float
    every: int = 1
    delay: int
    reason: str


class Scored(BaseModel):
    """An evaluation's figures by name. Answers repeat some as fields, and storage does not."""

    scores: dict[str, float] = {}
    # A script's own figures.
    logged: dict[str, float] = {}

    @model_validator(mode="before")
    @classmethod
    def _upgrade(cls, record: Any) -> Any:
        return with_scores(record) if isinstance(record, dict) else record

    @computed_field  # type: ignore[prop-decorator]
    @property
    def accuracy(self) -> float | None:
        return self.scores.get("accuracy")

    @computed_field  # type: ignore[prop-decorator]
    @property
    def map(self) -> float | None:
        return self.scores.get("map")

    @computed_field  # type: ignore[prop-decorator]
    @property
    def ap50(self) -> float | None:
        return self.scores.get("ap50")

    @property
    def score_kind(self) -> ScoreKind | None:
        return main_kind(self.scores) if self.scores else None

    @property
    def score(self) -> float | None:
        """The task's main one."""
        return self.scores[kind.name] if (kind := self.score_kind) else None


class Metric(Scored):
    """The steps since the previous record. Times are means per step, over all workers."""

    step: int
    epoch: float | None  # these three and the residual are null where a script gives none
    elapsed_s: float
    loss: float | None
    lr: float | None
    bytes_sent: int
    dense_bytes: int
    other_bytes: int
    compression_ratio: float | None
    step_ms: float
    data_ms: float
    compute_ms: float
    codec_ms: float
    wait_ms: float
    residual_norm: float | None
    # Only where the step ended with an evaluation.
    eval_samples: int | None = None
    # Each worker's step, less its waiting.
    worker_ms: list[float] = []
    sampling: Sampling | None = None
    # Only with a method on weights: what this step's exchange was set to, and why.
    ratio: float | None = None
    every: int | None = None
    delay: int | None = None
    reason: str | None = None
    workers: int | None = None
    replicas: int | None = None
    # Only for a language model: by all workers together.
    tokens_per_s: float | None = None

    @computed_field  # type: ignore[prop-decorator]
    @property
    def eval_loss(self) -> float | None:
        return self.scores.get("eval_loss")

    def figures(self) -> dict[str, float]:
        """Each single number but the step, for an experiment tracker."""
        numbers = {name: value for name, value in self if isinstance(value, int | float)}
        return {name: value for name, value in numbers.items() if name != "step"} | self.scores


class ExportedModel(BaseModel):
    which: WhichModel
    step: int
    score: float | None  # the task's main one; null where a stop left no time to validate


class Progress(BaseModel):
    step: int = 0
    total_steps: int | None = None
    eta_s: float | None = None


class Pace(BaseModel):
    """Means over so many steps."""

    steps: int
    step_ms: float
    busy_ms: float


class Summary(Scored):
    # Of a job that fine-tunes, from before its first step.
    initial_scores: dict[str, float] = {}
    loss: float | None = None
    compression_ratio: float | None = None
    bytes_sent: int | None = None
    dense_bytes: int | None = None
    other_bytes: int | None = None
    step_ms: float | None = None
    # The part of `step_ms` in which the slowest worker was not waiting.
    busy_ms: float | None = None
    # The parts of `step_ms` in which the mean worker waited for its data, and for the network.
    data_ms: float | None = None
    wait_ms: float | None = None
    tokens_per_s: float | None = None
    replicas: int | None = None
    # Without each attempt's first record, in which kernels compile and caches fill.
    steady: Pace | None = None

    @property
    def pace(self) -> Pace:
        """Of the whole run, where that was too short to have a steady one."""
        return self.steady or Pace(steps=0, step_ms=self.step_ms or 0, busy_ms=self.busy_ms or 0)


class Status(BaseModel):
    launch: int = 0
    attempt: int | None = None
    progress: Progress = Progress()
    summary: Summary = Summary()
    # Something that the user should know although the job goes on.
    notice: str | None = None


class Heartbeat(BaseModel):
    at: datetime = Field(default_factory=now)
    waiting_for: str | None = None
    cause: Cause | None = None  # of the wait
    notice: str | None = None
    faults: int = 0  # those of earlier launches too
    stop: Cause | None = None  # if the driver itself was told to stop


class Result(BaseModel):
    state: FinalState
    cause: Cause
    reason: str | None = None
    finished_at: datetime = Field(default_factory=now)

    @model_validator(mode="before")
    @classmethod
    def _infer_cause(cls, values: Any) -> Any:
        """A driver's last line in Ray's log has none, and neither has a file of format 1."""
        if not isinstance(values, dict) or values.get("cause"):
            return values
        usual = {"succeeded": Cause.FINISHED, "stopped": Cause.REQUESTED}
        cause = stop_named(values.get("reason")) or usual.get(str(values.get("state")))
        return values | {"cause": cause or Cause.JOB_ERROR}


class Manifest(BaseModel):
    """Written last: a checkpoint without one does not exist."""

    format: int = CHECKPOINT_FORMAT
    last: Metric
    summary: Summary
    best_score: float | None
    epoch: int
    samples_done: int  # of that epoch
    replicas: int
    checksums: list[int]  # the CRC-32 of each rank's file
