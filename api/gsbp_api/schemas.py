"""What the job routes take and answer."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from gsbp_ray.spec.causes import Cause
from gsbp_ray.spec.fields import Section, Whole
from gsbp_ray.spec.job import MAX_WORKERS
from gsbp_ray.spec.records import (
    DecisionRecord,
    ExportedModel,
    Layer,
    Metric,
    Progress,
    State,
    Summary,
)
from gsbp_ray.spec.stored import StoredSpec

ACTIVE_STATES = ("queued", "starting", "running")


class Job(BaseModel):
    model_config = ConfigDict(from_attributes=True)

    id: str
    name: str
    state: State
    stopping: bool = False
    cause: Cause | None = None
    reason: str | None
    notice: str | None
    spec: StoredSpec
    progress: Progress
    summary: Summary
    created_at: datetime
    finished_at: datetime | None
    comparison_id: str | None
    # Of a job with sites, and only in the answers to its submission and to its own address.
    join_code: str | None = None

    @property
    def is_active(self) -> bool:
        return self.state in ACTIVE_STATES


class JobPage(BaseModel):
    items: list[Job]
    next: str | None


class Resumption(Section):
    workers: Whole | None = Field(None, ge=1, le=MAX_WORKERS)


class MetricSeries(BaseModel):
    items: list[Metric]


class DecisionList(BaseModel):
    items: list[DecisionRecord]


class ModelList(BaseModel):
    items: list[ExportedModel]
    checkpoint_step: int | None  # after which a resume goes on; null if it would begin anew


class LayerList(BaseModel):
    items: list[Layer]


class Health(BaseModel):
    status: Literal["ok", "degraded"]
    reason: str | None
    ray_address: str
    resources: dict[str, float] | None
