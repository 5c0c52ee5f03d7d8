"""The dashboard's page, and what only it needs. These routes are not part of the API."""

from pathlib import Path
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.responses import FileResponse

from gsbp_api.access import COOKIE
from gsbp_api.dependencies import TheService
from gsbp_ray.spec.job import JobSpec
from gsbp_ray.spec.methods import METHODS
from gsbp_ray.spec.workload import MODEL_NAMES, SOURCE_NAMES

FILES = Path(__file__).parents[1] / "dashboard"
_POLICY = "default-src 'self'; base-uri 'none'; frame-ancestors 'none'"

router = APIRouter(include_in_schema=False)


@router.get("/")
def get_page(request: Request, service: TheService) -> Response:
    """The page holds no data. Without the token it asks for that."""
    status = 200 if service.access.admits(request) else 401
    headers = {"Content-Security-Policy": _POLICY, "Cache-Control": "no-store"}
    return FileResponse(FILES / "index.html", status, headers)


@router.post("/dashboard/session", status_code=204)
def sign_in(request: Request, response: Response, service: TheService) -> None:
    """Trades the bearer token for a cookie, which links and downloads can carry."""
    secure = request.url.scheme == "https"
    response.set_cookie(
        COOKIE, service.access.cookie, httponly=True, samesite="strict", secure=secure
    )


@router.get("/dashboard/choices")
def get_choices(service: TheService) -> dict[str, Any]:
    defaults = JobSpec().model_dump()
    defaults["optimizer"]["lr"] = defaults["task"] = None  # these follow from other fields
    return {
        "defaults": defaults,
        "needs_token": service.access.token is not None,
        "models": MODEL_NAMES,
        "sources": SOURCE_NAMES,
        "methods": list(METHODS),
    }
