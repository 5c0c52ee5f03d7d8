"""Accepts, finds, extends and removes comparisons. Their runs are ordinary jobs."""

from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from sqlalchemy import delete, select, update

from gsbp_api.comparisons.analysis import jobs_by_place
from gsbp_api.comparisons.request import ComparisonRequest
from gsbp_api.comparisons.schemas import ComparisonHead
from gsbp_api.database import ComparisonRow, JobRow
from gsbp_api.job_store import ConflictError, JobStore
from gsbp_api.paging import read_page
from gsbp_api.schemas import ACTIVE_STATES, Job
from gsbp_ray.records.run import Run, now
from gsbp_ray.runs.storage import RUN_ID, new_run_id
from gsbp_ray.spec.stored import as_document, unchecked


class Stored(NamedTuple):
    head: ComparisonHead
    request: ComparisonRequest  # with the seeds that were added
    jobs: list[Job]
    added_seeds: list[int]


class Listed(NamedTuple):
    head: ComparisonHead
    version: int  # changes whenever its verdict may


def accept(
    store: JobStore, request: ComparisonRequest, data_roots: list[str] | None, key: str | None
) -> str:
    """Queues all of its runs or none, and returns its id."""
    with store.adding() as session:
        known = select(ComparisonRow).where(ComparisonRow.idempotency_key == key)
        if key and (earlier := session.scalar(known)):
            if unchecked(ComparisonRequest, earlier.request, "request") != request:
                raise ConflictError("this Idempotency-Key was used for another comparison")
            return earlier.id
        row = ComparisonRow(
            id=new_run_id(),
            name=request.spec.name,
            request=as_document(request),
            created_at=now(),
            idempotency_key=key,
        )
        session.add(row)
        for spec in request.specs():
            store.enqueue(session, Run(spec=spec, data_roots=data_roots), comparison_id=row.id)
        return row.id


def find(store: JobStore, comparison_id: str) -> Stored | None:
    if not RUN_ID.fullmatch(comparison_id):
        return None
    with store.sessions() as session:
        row = session.scalar(select(ComparisonRow).where(ComparisonRow.id == comparison_id))
        own = select(JobRow).where(JobRow.comparison_id == comparison_id).order_by(JobRow.number)
        jobs = [Job.model_validate(job) for job in session.scalars(own)]
    if row is None:
        return None
    request = _request_of(row)
    head = _head(row, request, [job.state for job in jobs])
    return Stored(head, request, jobs, row.added_seeds or [])


def resume(
    store: JobStore, found: Stored, unfit: Container[str], data_roots: list[str] | None
) -> None:
    """Queues what is stopped, failed or missing, in the first order. Hold the store's lock.

    The `unfit` jobs become ordinary ones, and new ones take their places.
    """
    request = found.request
    jobs = jobs_by_place([job for job in found.jobs if job.id not in unfit])
    places = [(variant, seed) for seed in request.all_seeds() for variant in request.variants()]
    if all((job := jobs.get((v.label, seed))) and job.state == "succeeded" for v, seed in places):
        raise ConflictError("every run of this comparison has succeeded")
    for job in found.jobs:
        if job.id in unfit:
            store.change(job.id, job.state, comparison_id=None)
    for variant, seed in places:
        job = jobs.get((variant.label, seed))
        if job and job.state in ("stopped", "failed"):
            store.resume(job.id, job.spec, data_roots)
        elif job is None:
            with store.adding() as session:
                run = Run(spec=request.spec_of(variant, seed), data_roots=data_roots)
                store.enqueue(session, run, comparison_id=found.head.id)


def next_seeds(request: ComparisonRequest, count: int) -> list[int]:
    used = request.all_seeds()
    following = ((max(used) + more) % 2**32 for more in range(1, count + len(used) + 1))
    return [seed for seed in following if seed not in used][:count]


def add_seeds(
    store: JobStore, found: Stored, seeds: list[int], data_roots: list[str] | None
) -> None:
    """Queues all of their runs or none. Hold the store's lock."""
    with store.adding() as session:
        row = session.scalars(select(ComparisonRow).where(ComparisonRow.id == found.head.id)).one()
        row.added_seeds = [*(row.added_seeds or []), *seeds]
        for spec in found.request.model_copy(update={"seeds": seeds}).specs():
            store.enqueue(session, Run(spec=spec, data_roots=data_roots), comparison_id=row.id)


def remove(store: JobStore, found: Stored, with_jobs: bool) -> None:
    """Jobs that are kept become ordinary ones. Hold the store's lock."""
    if found.head.state == "running":
        raise ConflictError("the comparison is running: stop it first")
    for job in found.jobs if with_jobs else []:
        store.delete(job.id)
    with store.sessions.begin() as session:
        own = JobRow.comparison_id == found.head.id
        session.execute(update(JobRow).where(own).values(comparison_id=None))
        session.execute(delete(ComparisonRow).where(ComparisonRow.id == found.head.id))


def page(store: JobStore, limit: int, cursor: int | None) -> tuple[list[Listed], str | None]:
    """Newest first, and the next page's cursor."""
    with store.sessions() as session:
        rows, following = read_page(session, ComparisonRow, limit, cursor)
        ends: dict[str | None, list[Any]] = {row.id: [] for row in rows}
        theirs = select(JobRow.comparison_id, JobRow.state, JobRow.finished_at)
        for comparison_id, *end in session.execute(theirs.where(JobRow.comparison_id.in_(ends))):
            ends[comparison_id].append(end)
    heads = (_head(row, _request_of(row), [state for state, _ in ends[row.id]]) for row in rows)
    return [Listed(head, hash(str(ends[head.id]))) for head in heads], following


def _request_of(row: ComparisonRow) -> ComparisonRequest:
    request = unchecked(ComparisonRequest, row.request, "request")
    if not row.added_seeds:
        return request
    return request.model_copy(update={"seeds": [*request.all_seeds(), *row.added_seeds]})


def _head(row: ComparisonRow, request: ComparisonRequest, states: Sequence[str]) -> ComparisonHead:
    planned = len(request.variants()) * len(request.all_seeds())
    active = sum(state in ACTIVE_STATES for state in states)
    return ComparisonHead(
        id=row.id,
        name=row.name,
        created_at=row.created_at,
        state="running" if active else "ended",
        runs=planned,
        runs_ended=planned - active,
        runs_stopped=states.count("stopped"),
        runs_failed=states.count("failed"),
        runs_deleted=planned - len(states),
    )
