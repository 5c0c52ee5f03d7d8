from typing import Annotated

from fastapi import APIRouter, Query, Response

from gsbp_api.dependencies import (
    Cursor,
    IdempotencyKey,
    PageSize,
    TheJob,
    TheService,
    body_of,
    describe_body,
    refuse,
    require_still_allowed,
    still_runnable,
)
from gsbp_api.schemas import Job, JobPage, Resumption
from gsbp_ray.records.run import Run, State
from gsbp_ray.spec.job import JobSpec

router = APIRouter(prefix="/v1/jobs", tags=["jobs"])


@router.post("", status_code=201, openapi_extra=describe_body(JobSpec))
def submit_job(
    spec: Annotated[JobSpec, body_of(JobSpec)],
    service: TheService,
    response: Response,
    idempotency_key: IdempotencyKey = None,
) -> Job:
    """Queue a job. A repeat with the same `Idempotency-Key` returns the first one's job.

    The answer is 409 if that had another spec, and 429 if the queue is full.
    """
    if refusals := service.refusals(spec):
        refuse((at, "not_allowed", why) for at, why in refusals.items())
    run = Run(spec=spec, data_roots=service.access.roots_for(spec))
    job = service.store.accept(run, idempotency_key or None)
    response.headers["Location"] = f"{router.prefix}/{job.id}"
    return get_job(job, service)


@router.get("")
def list_jobs(
    service: TheService,
    state: Annotated[list[State] | None, Query()] = None,
    name: Annotated[str | None, Query(max_length=1000)] = None,
    limit: PageSize = 50,
    cursor: Cursor = None,
) -> JobPage:
    """Newest first. `name` is a part of it, of an id or of a script's path.

    For more, pass `next` as `cursor`.
    """
    return service.store.page(limit, int(cursor) if cursor else None, state or [], name)


@router.get("/{job_id}")
def get_job(job: TheJob, service: TheService) -> Job:
    if not job.spec.sites:
        return job
    return job.model_copy(
        update={"join_code": service.store.storage.folder(job.id).hub().read_code()}
    )


@router.delete("/{job_id}", status_code=204)
def delete_job(job: TheJob, service: TheService) -> None:
    """Remove a job that has ended, with its metrics, logs, checkpoints and models."""
    service.store.delete(job.id)


@router.post("/{job_id}/stop")
def stop_job(job: TheJob, service: TheService, force: bool = False) -> Job:
    """Ask a job to stop. One that is training first saves a checkpoint and exports its model.

    With `force`, or after its `cluster.stop_timeout_s`, it is ended without. The answer is 409
    if it has succeeded or failed.
    """
    service.store.stop(job.id, force)
    return service.store.get(job.id) or job


@router.post("/{job_id}/resume", openapi_extra=describe_body(Resumption, required=False))
def resume_job(
    job: TheJob,
    changes: Annotated[Resumption, body_of(Resumption, optional=True)],
    service: TheService,
) -> Job:
    """Queue a stopped or failed job again. It continues from its last checkpoint.

    The answer is 409 if this release refuses its stored spec.
    """
    service.store.require_own(job.id, "start it again yourself")
    spec = still_runnable(job.spec).with_workers(changes.workers or job.spec.cluster.workers)
    require_still_allowed(spec, service.access)
    service.store.resume(job.id, spec, service.access.roots_for(spec))
    return service.store.get(job.id) or job
