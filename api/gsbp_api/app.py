"""Builds the FastAPI application."""

import json
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.staticfiles import StaticFiles
from sqlalchemy.exc import OperationalError

from gsbp_api.access import Guard
from gsbp_api.comparisons.schemas import MoreSeeds
from gsbp_api.database import cause_of
from gsbp_api.dependencies import Service
from gsbp_api.job_store import ConflictError, QueueFullError
from gsbp_api.routes import comparisons, dashboard, events, health, jobs, outputs, reports, sites
from gsbp_api.schemas import Resumption
from gsbp_ray import __version__
from gsbp_ray.records.reports import Report
from gsbp_ray.runs.periodic import periodically
from gsbp_ray.runs.store.files import DamagedFileError
from gsbp_ray.runs.store.outage import StorageTimeoutError

MONITOR_INTERVAL_S = 0.5


def create_app(service: Service) -> FastAPI:
    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        service.monitor.complete_index()
        with periodically(service.monitor.tick, MONITOR_INTERVAL_S):
            yield

    app = FastAPI(title="gsbp-ray", version=__version__, lifespan=lifespan, redoc_url=None)
    app.state.service = service
    app.add_middleware(Guard, access=service.access, sessions=service.sessions)
    for routes in (jobs, outputs, sites, reports, events, comparisons, health, dashboard):
        app.include_router(routes.router)
    app.mount("/static", StaticFiles(directory=dashboard.FILES))
    schemas = app.openapi()["components"]["schemas"]
    for body in (Resumption, MoreSeeds, Report):
        schema = body.model_json_schema(ref_template="#/components/schemas/{model}")
        schemas |= schema.pop("$defs", {}) | schemas | {body.__name__: schema}

    _answer(app, ConflictError, 409, str)
    _answer(app, QueueFullError, 429, str)
    _answer(app, OSError, 503, lambda error: f"the storage failed: {error}")
    _answer(app, StorageTimeoutError, 503, str)
    _answer(app, DamagedFileError, 503, str)
    _answer(app, OperationalError, 503, lambda error: f"the database failed: {cause_of(error)}")
    _answer(app, RequestValidationError, 422, _without_input)
    return app


def _answer(app: FastAPI, kind: type[Exception], status: int, detail: Callable[[Any], Any]) -> None:
    def handle(request: Request, error: Exception) -> Response:
        # In ASCII: a request can hold what UTF-8 cannot.
        return Response(json.dumps({"detail": detail(error)}), status, None, "application/json")

    app.add_exception_handler(kind, handle)


def _without_input(error: RequestValidationError) -> list[dict[str, Any]]:
    return [{key: problem[key] for key in ("loc", "type", "msg")} for problem in error.errors()]
