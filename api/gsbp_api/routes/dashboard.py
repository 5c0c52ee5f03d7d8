"""The dashboard's page, and what only it needs. These routes are not part of the API."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import FileResponse

from gsbp_api.access import COOKIE
from gsbp_api.comparisons import store as comparisons
from gsbp_api.dependencies import TheJob, TheService
from gsbp_ray.spec.job import JobSpec
from gsbp_ray.spec.methods import METHODS
from gsbp_ray.spec.recipe import DEFAULT_RATES
from gsbp_ray.spec.shortest import shortest_document
from gsbp_ray.spec.stored import as_document, with_hidden_values
from gsbp_ray.spec.task_defaults import BY_TASK
from gsbp_ray.spec.tasks import TASKS
from gsbp_ray.spec.workload import MODEL_NAMES, SOURCE_NAMES

FILES = Path(__file__).parents[1] / "dashboard"
_POLICY = "default-src 'self'; base-uri 'none'; frame-ancestors 'none'"

router = APIRouter(include_in_schema=False)


@router.get("/")
def get_page(request: Request, service: TheService) -> Response:
    """The page holds no data. Without the token it asks for that."""
    status = 200 if service.access.admits(request, service.sessions) else 401
    headers = {"Content-Security-Policy": _POLICY, "Cache-Control": "no-store"}
    return FileResponse(FILES / "index.html", status, headers)


@router.get("/static/tasks.js")
def get_tasks() -> Response:
    """Each task's scores, as a module, so that no page needs a list of its own."""
    scores = {
        name: [asdict(kind) | {"heading": kind.heading} for kind in task.scores]
        for name, task in TASKS.items()
    }
    return Response(f"export default {json.dumps(scores)};", media_type="text/javascript")


@router.post("/dashboard/session", status_code=204)
def sign_in(request: Request, response: Response, service: TheService) -> None:
    """Trades the bearer token for a cookie, which links and downloads can carry."""
    if not service.access.admits(request, None):  # or a cookie could outlive its sign-out
        raise HTTPException(401, "signing in takes the token", {"WWW-Authenticate": "Bearer"})
    cookie, secure = service.sessions.begin(), request.url.scheme == "https"
    response.set_cookie(COOKIE, cookie, httponly=True, samesite="strict", secure=secure)


@router.delete("/dashboard/session", status_code=204)
def sign_out(request: Request, response: Response, service: TheService) -> None:
    service.sessions.end(request.cookies.get(COOKIE, ""))
    response.delete_cookie(COOKIE, httponly=True, samesite="strict")


@router.get("/dashboard/clone/{job_id}")
def get_clone(job: TheJob) -> dict[str, Any]:
    """What the form needs to hold, so that it posts the job's spec."""
    return with_hidden_values(shortest_document(job.spec))


@router.get("/dashboard/clone-comparison/{comparison_id}")
def get_clone_of_comparison(comparison_id: str, service: TheService) -> dict[str, Any]:
    if not (found := comparisons.find(service.store, comparison_id)):
        raise HTTPException(404, "there is no such comparison")
    spec = shortest_document(found.request.spec)
    return with_hidden_values(as_document(found.request) | {"spec": spec})


@router.get("/dashboard/choices")
def get_choices(service: TheService) -> dict[str, Any]:
    defaults = JobSpec().model_dump()
    defaults["optimizer"]["lr"] = defaults["task"] = None  # these follow from other fields
    for section, name in BY_TASK:
        defaults[section][name] = None
    return {
        "defaults": defaults,
        "needs_token": service.access.token is not None,
        "models": MODEL_NAMES,
        "sources": SOURCE_NAMES,
        "optimizers": list(DEFAULT_RATES),
        "methods": list(METHODS),
    }
