import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from itertools import islice
from typing import Annotated

from fastapi import APIRouter, Header
from fastapi.responses import StreamingResponse
from starlette.concurrency import run_in_threadpool

from gsbp_api.dependencies import TheJob, TheService
from gsbp_api.job_store import JobStore
from gsbp_ray.runs.folder import RunFolder
from gsbp_ray.spec.records import Metric

router = APIRouter(prefix="/v1/jobs/{job_id}", tags=["outputs"])

_INTERVAL_S = 1


@router.get(
    "/events",
    response_class=StreamingResponse,
    responses={200: {"content": {"text/event-stream": {}}}},
)
def get_events(
    job: TheJob, service: TheService, last_event_id: Annotated[int | None, Header(ge=0)] = None
) -> StreamingResponse:
    """Server-sent events until the job ends: `job` whenever it changes, and each new `metric`."""
    after_step = job.progress.step if last_event_id is None else last_event_id
    events = _events(service.store, job.id, after_step)
    headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}  # or nginx holds events back
    return StreamingResponse(events, 200, headers, "text/event-stream")


async def _events(store: JobStore, job_id: str, after_step: int) -> AsyncIterator[str]:
    folder, told, fetched_for = store.storage.folder(job_id), None, None
    while job := await run_in_threadpool(store.get, job_id):
        # New metrics always come with a change of the job, so an idle one costs no reads.
        if job != fetched_for:
            with suppress(OSError):  # they come when the storage is back
                while metrics := await run_in_threadpool(_next_metrics, folder, after_step):
                    yield "".join(map(_as_event, metrics))
                    after_step = metrics[-1].step
                fetched_for = job
        # A comment, where there is no news, keeps proxies from closing the stream.
        yield ":\n\n" if job == told else f"event: job\ndata: {job.model_dump_json()}\n\n"
        if not job.is_active:
            return
        told = job
        await asyncio.sleep(_INTERVAL_S)


def _as_event(metric: Metric) -> str:
    return f"event: metric\nid: {metric.step}\ndata: {metric.model_dump_json()}\n\n"


def _next_metrics(folder: RunFolder, after_step: int) -> list[Metric]:
    return list(islice(folder.metrics.read(after_step), 1000))
