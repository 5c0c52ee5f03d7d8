from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Response

from gsbp_api.comparisons import store as comparisons
from gsbp_api.comparisons.analysis import tabulate
from gsbp_api.comparisons.schemas import Comparison, ComparisonPage, ComparisonRequest
from gsbp_api.comparisons.verdict import verdict
from gsbp_api.database import ComparisonRow
from gsbp_api.dependencies import (
    Cursor,
    IdempotencyKey,
    PageSize,
    Service,
    TheService,
    body_of,
    describe_body,
    refuse,
)
from gsbp_api.job_store import ConflictError
from gsbp_api.schemas import Job
from gsbp_ray.runs.storage import Storage
from gsbp_ray.spec.records import Metric

router = APIRouter(prefix="/v1/comparisons", tags=["comparisons"])


@router.post("", status_code=201, openapi_extra=describe_body(ComparisonRequest))
def submit_comparison(
    request: Annotated[ComparisonRequest, body_of(ComparisonRequest)],
    service: TheService,
    response: Response,
    idempotency_key: IdempotencyKey = None,
) -> Comparison:
    """Queue a job for each method, ratio and seed, and a dense one for each seed."""
    for spec in request.specs():
        for at, why in service.access.refusals(spec).items():
            place = ("methods",) if at[0] == "compression" and request.methods else ("spec", *at)
            refuse([(place, "not_allowed", why)])
    roots = service.access.data_roots
    comparison_id = comparisons.accept(service.store, request, roots, idempotency_key or None)
    response.headers["Location"] = f"{router.prefix}/{comparison_id}"
    return get_comparison(comparison_id, service)


@router.get("")
def list_comparisons(
    service: TheService, limit: PageSize = 50, cursor: Cursor = None
) -> ComparisonPage:
    """Newest first."""
    return comparisons.page(service.store, limit, int(cursor) if cursor else None)


@router.get("/{comparison_id}")
def get_comparison(
    comparison_id: str,
    service: TheService,
    bandwidth_mbit: Annotated[float | None, Query(ge=0.1, le=1e7)] = None,
) -> Comparison:
    """The results so far. With `bandwidth_mbit`, times are projected for such a link."""
    row, jobs = _find(service, comparison_id)
    request = ComparisonRequest.model_validate(row.request)
    head = comparisons.head(row, [job.state for job in jobs])
    storage = service.store.storage
    entries, target = tabulate(
        request, jobs, lambda job: _evaluations(storage, job.id, job.finished_at), bandwidth_mbit
    )
    task = request.spec.task_facts
    name = {"map": "mAP"}.get(task.scores[0].name, task.scores[0].name)  # as it was released
    return Comparison(
        **dict(head),
        request=request,
        score_name=name,
        target=target,
        projected_for_mbit=bandwidth_mbit,
        entries=entries,
        verdict=verdict(head, entries, task, bandwidth_mbit),
    )


@router.post("/{comparison_id}/stop")
def stop_comparison(comparison_id: str, service: TheService, force: bool = False) -> Comparison:
    """Stop those of its jobs that have not ended; with `force`, without their checkpoints."""
    for job in reversed(_find(service, comparison_id)[1]):
        with suppress(ConflictError):
            service.store.stop(job.id, force)
    return get_comparison(comparison_id, service)


def _find(service: Service, comparison_id: str) -> tuple[ComparisonRow, list[Job]]:
    if found := comparisons.find(service.store, comparison_id):
        return found
    raise HTTPException(404, "there is no such comparison")


@lru_cache(maxsize=200)
def _evaluations(storage: Storage, job_id: str, finished_at: datetime) -> list[Metric]:
    return [m for m in storage.folder(job_id).metrics.overview() if m.score is not None]
