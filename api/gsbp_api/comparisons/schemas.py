"""What the comparison routes answer."""

from datetime import datetime
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from gsbp_api.comparisons.request import MAX_RUNS, ComparisonRequest
from gsbp_ray.records.ratios import OVERALL_RATIO, STEPS_RATIO
from gsbp_ray.spec.fields import Options, Section, Whole
from gsbp_ray.spec.stored import SHOWING, ShownSpec, reading_unchecked

RunState = Literal["queued", "starting", "running", "succeeded", "failed", "stopped", "deleted"]


class MoreSeeds(Section):
    count: Whole = Field(2, ge=1, le=MAX_RUNS)


class Estimate(BaseModel):
    mean: float
    margin: float | None = Field(description="Half of the 95% interval. Null with one seed.")


class PlannedRun(BaseModel):
    seed: int
    state: RunState
    job_id: str | None = None
    reason: str | None = None
    is_added: bool = Field(False, description="Whether its seed came later.")
    missing: str | None = Field(None, description="Why it says nothing about its method.")
    # Only for a run that has succeeded, and is not missing.
    score: float | None = None
    added_ms: float | None = None  # to each of its steps, by a projection
    added_s_per_other_byte: float | None = None


class Entry(BaseModel):
    """One way to compress. Its figures are over the comparison's `seeds`, or else null."""

    label: str
    method: str
    ratio: float | Literal["auto"] | None
    every: int | None = None
    delay: int | None = None
    options: Options = {}
    runs: list[PlannedRun] = []
    job_ids: list[str]
    succeeded: int
    problem: str | None = Field(None, description="Why its first failed run failed.")
    score: Estimate | None = None
    difference: Estimate | None = Field(None, description="Its score less dense's, by seed.")
    much_worse_seeds: list[int] = []
    seeds_to_settle: int | None = None  # further ones, to tell whether it is as good as dense
    seeds_to_settle_speed: int | None = None  # and whether its speed is worthwhile
    overall_ratio: float | None = Field(None, description=OVERALL_RATIO)
    compression_ratio: float | None = Field(None, description=STEPS_RATIO)
    bytes_sent: float | None = None
    other_bytes: float | None = None
    step_ms: float | None = None
    speedup: float | None = Field(None, description="Dense's step time over its own.")
    speedup_interval: tuple[float, float] | None = None  # 95%; null with one seed
    time_to_target_s: float | None = Field(
        None,
        description="From the first step to the first evaluation at the target, if every run got "
        "there.",
    )
    # With auto: what its first run had come to in the end.
    chosen_ratio: float | None = None
    chosen_every: int | None = None
    chosen_delay: int | None = None


class Recommendation(BaseModel):
    text: str
    label: str  # of its entry
    spec: ShownSpec = Field(description="Ready to post as a job, but for a script's variables.")
    time_to_target_s: float | None
    more_seeds: int | None = Field(description="That would settle what is open.")


class ComparisonHead(BaseModel):
    id: str
    name: str
    created_at: datetime
    state: Literal["running", "ended"]
    runs: int
    runs_ended: int
    # Of those that have ended.
    runs_stopped: int = 0
    runs_failed: int = 0
    runs_deleted: int = 0


class Comparison(ComparisonHead):
    request: Annotated[ComparisonRequest, reading_unchecked(ComparisonRequest, "request"), SHOWING]
    score_name: str  # accuracy, mAP or eval_loss
    target: float | None
    seeds: list[int] = Field([], description="Those that every figure is over.")
    # If not null, all times and the verdict are projected for this link, and not measured.
    projected_for_mbit: float | None
    projected_for_latency_ms: float | None = None
    entries: list[Entry]
    verdict: str
    mistake: str | None = Field(None, description="In its spec, which no resume can mend.")
    recommendation: Recommendation | None = None

    @property
    def is_projected(self) -> bool:
        return bool(self.projected_for_mbit or self.projected_for_latency_ms)


class ListedComparison(ComparisonHead):
    verdict: str


class ComparisonPage(BaseModel):
    items: list[ListedComparison]
    next: str | None
