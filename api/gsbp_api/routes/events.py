import asyncio
from collections.abc import AsyncIterable
from contextlib import suppress
from itertools import islice
from typing import Annotated

from fastapi import APIRouter, Header
from fastapi.sse import EventSourceResponse, ServerSentEvent
from starlette.concurrency import run_in_threadpool

from gsbp_api.dependencies import TheFolder, TheJob, TheService
from gsbp_ray.records.run import Metric
from gsbp_ray.runs.store.folder import RunFolder

router = APIRouter(prefix="/v1/jobs/{job_id}", tags=["outputs"])

_INTERVAL_S = 1


@router.get("/events", response_class=EventSourceResponse)
async def get_events(
    job: TheJob,
    folder: TheFolder,
    service: TheService,
    last_event_id: Annotated[int | None, Header(ge=0)] = None,
) -> AsyncIterable[ServerSentEvent]:
    """Server-sent events until the job ends: `job` whenever it changes, and each new `metric`.

    `Last-Event-ID: STEP` starts after that step.
    """
    after_step = job.progress.step if last_event_id is None else last_event_id
    told = fetched_for = None
    while latest := await run_in_threadpool(service.store.get, job.id):
        # New metrics always come with a change of the job, so an idle one costs no reads.
        if latest != fetched_for:
            with suppress(OSError):  # they come when the storage is back
                while metrics := await run_in_threadpool(_next_metrics, folder, after_step):
                    for metric in metrics:
                        yield ServerSentEvent(event="metric", id=str(metric.step), data=metric)
                    after_step = metrics[-1].step
                fetched_for = latest
        if latest != told:
            yield ServerSentEvent(event="job", data=(told := latest))
        if not latest.is_active:
            return
        await asyncio.sleep(_INTERVAL_S)


def _next_metrics(folder: RunFolder, after_step: int) -> list[Metric]:
    return list(islice(folder.metrics.read(after_step), 1000))
