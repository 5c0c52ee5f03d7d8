from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from typing import Annotated

from fastapi import APIRouter, Depends, HTTPException, Query, Response
from fastapi.responses import HTMLResponse
from pydantic import ValidationError

from gsbp_api.comparisons import report
from gsbp_api.comparisons import store as comparisons
from gsbp_api.comparisons.analysis import tabulate
from gsbp_api.comparisons.missing import mistake_in, other_workers
from gsbp_api.comparisons.projection import Link
from gsbp_api.comparisons.request import ComparisonRequest
from gsbp_api.comparisons.schemas import Comparison, ComparisonPage, ListedComparison, MoreSeeds
from gsbp_api.comparisons.store import Stored
from gsbp_api.comparisons.verdict import verdict
from gsbp_api.dependencies import (
    Cursor,
    IdempotencyKey,
    PageSize,
    Service,
    TheService,
    body_of,
    describe_body,
    refuse,
    require_still_allowed,
    still_runnable,
)
from gsbp_api.job_store import ConflictError
from gsbp_api.schemas import Job
from gsbp_ray.records.run import Metric
from gsbp_ray.runs.storage import Storage
from gsbp_ray.runs.store.files import DamagedFileError
from gsbp_ray.spec.reading import field_errors

router = APIRouter(prefix="/v1/comparisons", tags=["comparisons"])


async def _link(
    bandwidth_mbit: Annotated[float | None, Query(ge=0.1, le=1e7)] = None,
    added_latency_ms: Annotated[float | None, Query(ge=0, le=10_000)] = None,
) -> Link:
    return Link(bandwidth_mbit, added_latency_ms or None)


TheLink = Annotated[Link, Depends(_link)]


@router.post("", status_code=201, openapi_extra=describe_body(ComparisonRequest))
def submit_comparison(
    request: Annotated[ComparisonRequest, body_of(ComparisonRequest)],
    service: TheService,
    response: Response,
    idempotency_key: IdempotencyKey = None,
) -> Comparison:
    """Queue a job for each method, ratio and seed, and a dense one for each seed."""
    for spec in request.specs():
        for at, why in service.refusals(spec).items():
            place = ("methods",) if at[0] == "compression" and request.methods else ("spec", *at)
            if at[0] == "compression" and spec.compression.method in (
                v.method for v in request.also
            ):
                place = ("also",)
            refuse([(place, "not_allowed", why)])
    roots = service.access.roots_for(request.spec)
    comparison_id = comparisons.accept(service.store, request, roots, idempotency_key or None)
    response.headers["Location"] = f"{router.prefix}/{comparison_id}"
    return get_comparison(comparison_id, service, Link())


@router.get("")
def list_comparisons(
    service: TheService, limit: PageSize = 50, cursor: Cursor = None
) -> ComparisonPage:
    """Newest first."""
    listed, following = comparisons.page(service.store, limit, int(cursor) if cursor else None)
    items = [
        ListedComparison(**dict(head), verdict=_verdict_or_trouble(service, head.id, version))
        for head, version in listed
    ]
    return ComparisonPage(items=items, next=following)


@router.get("/{comparison_id}")
def get_comparison(comparison_id: str, service: TheService, link: TheLink) -> Comparison:
    """The results so far. With a bandwidth or an added latency, times are projected for that."""
    return _result(service, _find(service, comparison_id), link)


@router.get("/{comparison_id}/report", response_class=HTMLResponse)
def get_report(comparison_id: str, service: TheService, link: TheLink) -> HTMLResponse:
    """The same as one HTML page, which needs nothing else."""
    found = _find(service, comparison_id)
    evaluations = {j.id: _evaluations_of(service, j) for j in found.jobs if j.state == "succeeded"}
    headers = {
        "Content-Disposition": f'attachment; filename="{found.head.id}.html"',
        "Content-Security-Policy": report.POLICY,
    }
    return HTMLResponse(report.as_html(_result(service, found, link), evaluations), 200, headers)


@router.delete("/{comparison_id}", status_code=204)
def delete_comparison(comparison_id: str, service: TheService, with_jobs: bool = False) -> None:
    """Remove a comparison that has ended. Its jobs stay, unless `with_jobs`."""
    with service.store.lock:
        comparisons.remove(service.store, _find(service, comparison_id), with_jobs)


@router.post("/{comparison_id}/stop")
def stop_comparison(comparison_id: str, service: TheService, force: bool = False) -> Comparison:
    """Stop those of its jobs that have not ended; with `force`, without their checkpoints."""
    for job in reversed(_find(service, comparison_id).jobs):
        with suppress(ConflictError):
            service.store.stop(job.id, force)
    return get_comparison(comparison_id, service, Link())


@router.post("/{comparison_id}/resume")
def resume_comparison(comparison_id: str, service: TheService) -> Comparison:
    """Run whatever is stopped, failed or deleted. A job continues from its last checkpoint."""
    with service.store.lock:
        found = _allowed(service, comparison_id)
        if any(job.stopping for job in found.jobs):
            raise ConflictError("a run is still stopping: resume once it has")
        if (mistake := mistake_in(found.jobs) or "").startswith("script.score"):
            raise ConflictError(f"{mistake}. Post the comparison again with that corrected")
        cluster = found.request.spec.cluster
        unfit = {j.id for j in found.jobs if other_workers(j, cluster, _evaluations_of(service, j))}
        comparisons.resume(
            service.store, found, unfit, service.access.roots_for(found.request.spec)
        )
    return get_comparison(comparison_id, service, Link())


@router.post("/{comparison_id}/seeds", openapi_extra=describe_body(MoreSeeds, required=False))
def add_seeds(
    comparison_id: str,
    more: Annotated[MoreSeeds, body_of(MoreSeeds, optional=True)],
    service: TheService,
) -> Comparison:
    """Run every entry on `count` further seeds."""
    with service.store.lock:
        found = _allowed(service, comparison_id)
        seeds = comparisons.next_seeds(found.request, more.count)
        try:
            found.request.with_seeds(seeds)
        except ValidationError as error:
            raise ConflictError(field_errors(error)[0][2]) from error
        comparisons.add_seeds(
            service.store, found, seeds, service.access.roots_for(found.request.spec)
        )
    return get_comparison(comparison_id, service, Link())


def _result(service: Service, found: Stored, link: Link) -> Comparison:
    head, request, jobs, added_seeds = found
    table = tabulate(request, jobs, lambda job: _evaluations_of(service, job), link, added_seeds)
    text, recommendation = verdict(head, request, table, link)
    script = request.spec.script
    score = (script and script.score) or request.spec.task_facts.scores[0].name
    return Comparison(
        **dict(head),
        **table._asdict(),
        request=request,
        score_name="mAP" if score == "map" and not script else score,
        projected_for_mbit=link.mbit,
        projected_for_latency_ms=link.added_latency_ms,
        verdict=text,
        recommendation=recommendation,
    )


def _verdict_or_trouble(service: Service, comparison_id: str, version: int) -> str:
    """One damaged run must not fail the whole list."""
    try:
        return _verdict(service, comparison_id, version)
    except (OSError, DamagedFileError) as error:
        return f"No verdict: {error}."


@lru_cache(maxsize=1000)
def _verdict(service: Service, comparison_id: str, version: int) -> str:
    found = comparisons.find(service.store, comparison_id)
    return _result(service, found, Link()).verdict if found else "It has just been deleted."


def _find(service: Service, comparison_id: str) -> Stored:
    if found := comparisons.find(service.store, comparison_id):
        return found
    raise HTTPException(404, "there is no such comparison")


def _allowed(service: Service, comparison_id: str) -> Stored:
    found = _find(service, comparison_id)
    request = still_runnable(found.request)
    for variant in request.variants():
        require_still_allowed(request.spec_of(variant, 0), service.access)
    return found


def _evaluations_of(service: Service, job: Job) -> list[Metric]:
    if job.is_active:
        return []
    return _evaluations(service.store.storage, job.id, job.finished_at)


@lru_cache(maxsize=200)
def _evaluations(storage: Storage, job_id: str, finished_at: datetime) -> list[Metric]:
    return [m for m in storage.folder(job_id).metrics.overview() if m.score is not None]
