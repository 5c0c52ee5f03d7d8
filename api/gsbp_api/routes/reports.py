from functools import lru_cache
from typing import Annotated

from fastapi import APIRouter, Path

from gsbp_api.dependencies import TheService, body_of, describe_body
from gsbp_api.job_store import ConflictError
from gsbp_ray.records.reports import Report
from gsbp_ray.runs.launch import ReplacedError
from gsbp_ray.runs.recording.reported_run import ReportedRun
from gsbp_ray.runs.storage import Storage

router = APIRouter(prefix="/v1/reports", tags=["reports"])


@router.post("/{run_id}", status_code=204, openapi_extra=describe_body(Report))
def take_report(
    run_id: Annotated[str, Path(pattern=r"^[0-9]{8}-[0-9]{6}-[0-9a-f]{6}$")],
    report: Annotated[Report, body_of(Report)],
    service: TheService,
) -> None:
    """The figures of a script that runs elsewhere with `GSBP_URL` set. It shows as a job."""
    try:
        _run(service.store.storage, run_id).take(report)
    except ReplacedError as error:
        raise ConflictError(str(error)) from error


@lru_cache(maxsize=256)
def _run(storage: Storage, run_id: str) -> ReportedRun:
    return ReportedRun(storage.folder(run_id))
