"""What the routes are handed."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, NoReturn, TypeVar

from fastapi import Depends, Header, HTTPException, Query, Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, ValidationError

from gsbp_api.access import Access
from gsbp_api.job_store import ConflictError, JobStore
from gsbp_api.monitor import Monitor
from gsbp_api.ray_jobs import RayJobs
from gsbp_api.schemas import Job
from gsbp_api.sessions import Sessions
from gsbp_ray.errors import SetupError
from gsbp_ray.runs.store.folder import SCRIPTS_NEED_A_FOLDER, SITES_NEED_A_FOLDER, RunFolder
from gsbp_ray.spec.job import JobSpec
from gsbp_ray.spec.reading import MAX_SPEC_BYTES, field_errors, parse_document
from gsbp_ray.spec.stored import Kind, checked

Body = TypeVar("Body", bound=BaseModel)
Problem = tuple[tuple[int | str, ...], str, str]  # the place, the kind and the message

PRINTABLE = r"^[^\x00-\x1f]*$"
IdempotencyKey = Annotated[str | None, Header(max_length=200, pattern=PRINTABLE)]
Cursor = Annotated[str | None, Query(pattern=r"^[0-9]{1,18}$")]
PageSize = Annotated[int, Query(ge=1, le=500)]


@dataclass(frozen=True, eq=False)
class Service:
    store: JobStore
    ray: RayJobs
    monitor: Monitor
    access: Access
    sessions: Sessions

    def refusals(self, spec: JobSpec) -> dict[tuple[str, ...], str]:
        """By the operator's word, and by the kind of storage."""
        found: dict[tuple[str, ...], str] = {}
        found.update(self.access.refusals(spec).items())
        if self.store.storage.filesystem.type_name != "local":
            needs = {"sites": SITES_NEED_A_FOLDER, "script": SCRIPTS_NEED_A_FOLDER}
            found |= {(name,): why for name, why in needs.items() if getattr(spec, name)}
        return found


async def _service(request: Request) -> Service:
    return request.app.state.service


TheService = Annotated[Service, Depends(_service)]


def _job(job_id: str, service: TheService) -> Job:
    job = service.store.get(job_id)
    if job is None:
        raise HTTPException(404, "there is no such job")
    return job


TheJob = Annotated[Job, Depends(_job)]


async def _folder(job: TheJob, service: TheService) -> RunFolder:
    return service.store.storage.folder(job.id)


TheFolder = Annotated[RunFolder, Depends(_folder)]


def body_of(kind: type[Body], optional: bool = False) -> Any:
    """Read as a spec file is read, so that YAML works and both give the same errors."""

    async def read(request: Request) -> Body:
        content = b""
        async for piece in request.stream():
            content += piece
            if len(content) > MAX_SPEC_BYTES:
                raise HTTPException(413, f"a body may have at most {MAX_SPEC_BYTES:,} bytes")
        if optional and not content:
            return kind()
        is_json = "yaml" not in request.headers.get("content-type", "")
        try:
            return kind.model_validate(parse_document(content, is_json=is_json))
        except ValidationError as error:
            refuse(field_errors(error))
        except SetupError as error:
            hint = " (send YAML with Content-Type: application/yaml)" if is_json else ""
            refuse([((), "syntax_error", f"{error}{hint}")])

    return Depends(read)


def describe_body(kind: type[BaseModel], required: bool = True) -> dict[str, Any]:
    """For OpenAPI, which cannot see what `body_of` reads."""
    schema = {"schema": {"$ref": f"#/components/schemas/{kind.__name__}"}}
    content = {"application/json": schema, "application/yaml": schema}
    return {"requestBody": {"required": required, "content": content}}


def still_runnable(stored: Kind) -> Kind:
    """The rules may be others than when it was posted."""
    try:
        return checked(stored)
    except SetupError as error:
        raise ConflictError(str(error)) from error


def require_still_allowed(spec: JobSpec, access: Access) -> None:
    """The operator may allow less than when the spec was posted."""
    for at, why in access.refusals(spec).items():
        raise HTTPException(403, f"{'.'.join(at)}: {why}")


def refuse(problems: Iterable[Problem]) -> NoReturn:
    raise RequestValidationError(
        [{"loc": ("body", *at), "type": kind, "msg": text} for at, kind, text in problems]
    )
