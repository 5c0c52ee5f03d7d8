"""What a run's folder holds. docs/formats.md describes the format."""

from datetime import UTC, datetime
from typing import Any, Literal

from pydantic import BaseModel, Field, computed_field, model_validator

from gsbp_ray.records import ratios
from gsbp_ray.records.causes import Cause, stop_named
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

    draw_rates: list[float] = Field(description="The share of each layer that is sent in a step.")
    median_wait: int = Field(description="The steps since a block was last sent.")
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
    logged: dict[str, float] = Field(
        {}, description="A script's own figures. The CSV has each as logged.NAME."
    )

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
    epoch: float | None = Field(description="Null where a script logs none, as is the loss.")
    elapsed_s: float = Field(description="Includes evaluations.")
    loss: float | None
    lr: float | None = Field(description="That of the last step. Null for a script.")
    bytes_sent: int = Field(description="A total for the run, like the next three.")
    dense_bytes: int
    other_bytes: int
    compression_ratio: float | None = Field(description=ratios.STEPS_RATIO)
    step_ms: float
    data_ms: float = Field(description="The wait for a batch.")
    compute_ms: float = Field(description="Both passes and the optimizer.")
    codec_ms: float = Field(description="The method's own work.")
    wait_ms: float = Field(
        description="For the network and slower workers. With DDP, what no pass overlaps."
    )
    residual_norm: float | None = Field(
        description="The L2 norm of what a worker has not sent yet."
    )
    eval_samples: int | None = Field(None, description="Only at a step with an evaluation.")
    worker_ms: list[float] = Field([], description="Each step less its waiting. Not in the CSV.")
    sampling: Sampling | None = Field(None, description="Not in the CSV.")
    ratio: float | None = Field(
        None, description="With the next three, the plan of a method on weights, and why."
    )
    every: int | None = None
    delay: int | None = None
    reason: str | None = None
    workers: int | None = None
    replicas: int | None = None
    tokens_per_s: float | None = Field(None, description="Of a language model, on all workers.")

    @computed_field  # type: ignore[prop-decorator]
    @property
    def eval_loss(self) -> float | None:
        return self.scores.get("eval_loss")

    @computed_field(description=ratios.OVERALL_RATIO)  # type: ignore[prop-decorator]
    @property
    def overall_ratio(self) -> float | None:
        return ratios.overall_ratio(self.dense_bytes, self.bytes_sent, self.other_bytes)

    def figures(self) -> dict[str, float]:
        """Each single number but the step, for an experiment tracker."""
        values = [("overall_ratio", self.overall_ratio), *self]
        numbers = {name: value for name, value in values if isinstance(value, int | float)}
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
    initial_scores: dict[str, float] = Field(
        {}, description="Of a job that fine-tunes, from before its first step."
    )
    loss: float | None = None
    compression_ratio: float | None = Field(None, description=ratios.STEPS_RATIO)
    bytes_sent: int | None = None
    dense_bytes: int | None = None
    other_bytes: int | None = None
    step_ms: float | None = Field(None, description="The mean, which includes data_ms and wait_ms.")
    busy_ms: float | None = Field(
        None, description="The part in which the slowest worker was not waiting."
    )
    # The parts of `step_ms` in which the mean worker waited for its data, and for the network.
    data_ms: float | None = None
    wait_ms: float | None = None
    tokens_per_s: float | None = None
    replicas: int | None = None
    steady: Pace | None = Field(
        None, description="Without the first record after each start, in which kernels compile."
    )

    @computed_field(description=ratios.OVERALL_RATIO)  # type: ignore[prop-decorator]
    @property
    def overall_ratio(self) -> float | None:
        return ratios.overall_ratio(self.dense_bytes, self.bytes_sent, self.other_bytes)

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
    shards: list[int] = []  # which one each rank holds, where a replica's workers divide it
