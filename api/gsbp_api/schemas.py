"""What the job routes take and answer."""

from datetime import datetime
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from gsbp_ray.records.causes import Cause
from gsbp_ray.records.run import (
    DecisionRecord,
    ExportedModel,
    Layer,
    Metric,
    Progress,
    State,
    Summary,
)
from gsbp_ray.runs.store.script_files import ScriptFile
from gsbp_ray.spec.fields import Section, Whole
from gsbp_ray.spec.job import MAX_WORKERS
from gsbp_ray.spec.stored import ShownSpec

ACTIVE_STATES = ("queued", "starting", "running")


class Job(BaseModel):
    model_config = ConfigDict(from_attributes=True)

    id: str
    name: str
    state: State
    stopping: bool = Field(False, description="From a request to stop until the end.")
    cause: Cause | None = Field(
        None, description="The kind of reason. Releases may add kinds, and an unknown one is null."
    )
    reason: str | None = Field(description="What it waits for, or why it ended.")
    notice: str | None = Field(
        description="A fault that it survived, failed checkpoints, or changed data."
    )
    spec: ShownSpec
    progress: Progress
    summary: Summary
    created_at: datetime
    finished_at: datetime | None
    comparison_id: str | None
    join_code: str | None = Field(
        None, description="Of a job with sites. Null in lists and events."
    )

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
    checkpoint_step: int | None = Field(
        description="After which a resume goes on, if not from the start."
    )


class FileList(BaseModel):
    items: list[ScriptFile]


class LayerList(BaseModel):
    items: list[Layer]


class Health(BaseModel):
    status: Literal["ok", "degraded"]
    reason: str | None
    ray_address: str
    resources: dict[str, float] | None
