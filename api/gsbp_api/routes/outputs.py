import csv
import io
import posixpath
import zlib
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Annotated, Any, Literal
from urllib.parse import quote

from fastapi import APIRouter, HTTPException, Query, Response
from fastapi.responses import PlainTextResponse, StreamingResponse

from gsbp_api.dependencies import TheFolder, TheJob
from gsbp_api.schemas import DecisionList, FileList, Job, LayerList, MetricSeries, ModelList
from gsbp_ray.records.data_report import DataReport
from gsbp_ray.records.run import Metric, WhichModel
from gsbp_ray.runs.store.checkpoints import step_of
from gsbp_ray.runs.store.folder import RunFolder
from gsbp_ray.runs.store.metric_log import OVERVIEW_POINTS
from gsbp_ray.runs.store.model_archive import as_zip, script_files_as_zip
from gsbp_ray.runs.store.script_files import ScriptFiles
from gsbp_ray.runs.store.thinning import FEWEST_POINTS, thin
from gsbp_ray.spec.tasks import SCORES

router = APIRouter(prefix="/v1/jobs/{job_id}", tags=["outputs"])

_COLUMNS = [
    name
    for name in Metric.model_fields
    if name not in ("scores", "logged", "worker_ms", "sampling")
]


@router.get("/metrics", response_model=MetricSeries, responses={200: {"content": {"text/csv": {}}}})
def get_metrics(
    job: TheJob,
    folder: TheFolder,
    after_step: Annotated[int, Query(ge=0)] = 0,
    points: Annotated[int | None, Query(ge=FEWEST_POINTS, le=OVERVIEW_POINTS)] = None,
    format: Literal["json", "csv"] = "json",
) -> Response:
    """One record for each logged step, in order; or at most `points` of them, spikes kept.

    The answer is 503 if a file of records is damaged.
    """
    metrics: Iterable[Metric] = folder.metrics.read(after_step)
    if points:
        metrics = thin([m for m in folder.metrics.overview() if m.step > after_step], points)
    if format == "csv":
        logged = (
            {name for metric in folder.metrics.read() for name in metric.logged}
            if job.spec.script
            else ()
        )
        return _whole(_as_csv(metrics, sorted(logged)), _saved_as(f"{folder.id}.csv"), "text/csv")
    return _whole(_as_json(metrics), {}, "application/json")


@router.get("/layers")
def get_layers(folder: TheFolder) -> LayerList:
    """What the entries of a metric's `sampling.draw_rates` stand for. Empty but for `gsbp`."""
    return LayerList(items=folder.read_layers())


@router.get("/decisions")
def get_decisions(folder: TheFolder) -> DecisionList:
    """Each ratio, period and delay of `gsbp`, and why. `compression.decisions` replays them."""
    return DecisionList(items=folder.read_decisions())


@router.get("/data")
def get_data(job: TheJob, folder: TheFolder) -> DataReport:
    """What the job reads, and what it leaves out and why, as `gsbp inspect` says it."""
    if report := folder.read_data_report():
        return report
    raise HTTPException(404, f"the job has made no report on its data; it is {job.state}")


@router.get("/logs", response_class=PlainTextResponse)
def get_logs(
    folder: TheFolder,
    tail: Annotated[int | None, Query(ge=1, le=100_000)] = None,
    after: Annotated[int, Query(ge=0)] = 0,
) -> Response:
    """What the driver and the workers have printed so far, or its last `tail` lines.

    With an answer's `Log-Position` header as `after`, only what has come since.
    """
    chunks = folder.log_chunks()
    headers = {"Log-Position": str(len(chunks))}
    if tail:
        return PlainTextResponse(folder.read_log_tail(chunks[after:], tail), headers=headers)
    return StreamingResponse(folder.read_log(chunks[after:]), 200, headers, "text/plain")


@router.get("/models")
def get_models(folder: TheFolder) -> ModelList:
    """The models that can be downloaded, each with its own step and score."""
    steps = map(step_of, folder.checkpoints.committed())
    return ModelList(items=list(folder.models().values()), checkpoint_step=next(steps, None))


@router.get(
    "/model",
    response_class=StreamingResponse,
    responses={200: {"content": {"application/octet-stream": {}, "application/zip": {}}}},
)
def get_model(
    job: TheJob,
    folder: TheFolder,
    which: WhichModel = "last",
    format: Literal["safetensors", "zip"] = "safetensors",
) -> StreamingResponse:
    """The global weights as safetensors, with class names and preprocessing as metadata.

    The zip also has a language model's configuration and tokenizer, for `from_pretrained`.
    """
    if not folder.has_model(which):
        others = (f". Its {m.which} model is of step {m.step}" for m in folder.models().values())
        lack = f"the job has exported no {which} model; it is {job.state}"
        raise HTTPException(404, lack + "".join(others))
    headers = _saved_as(f"{job.id}-{which}.{format}")
    if format == "zip":
        return StreamingResponse(as_zip(folder, which), 200, headers, "application/zip")
    return StreamingResponse(folder.read_model(which), 200, headers, "application/octet-stream")


@router.get(
    "/files", response_model=FileList, responses={200: {"content": {"application/zip": {}}}}
)
def get_files(job: TheJob, folder: TheFolder, format: Literal["json", "zip"] = "json") -> Any:
    """What a script has saved in GSBP_CHECKPOINT_DIR, as a list or as one zip."""
    files = _script_files(job, folder)
    if format == "json":
        return FileList(items=files.listed())
    headers = _saved_as(f"{job.id}.zip")
    return StreamingResponse(script_files_as_zip(files), 200, headers, "application/zip")


@router.get(
    "/files/{path:path}",
    response_class=StreamingResponse,
    responses={200: {"content": {"application/octet-stream": {}}}},
)
def get_file(job: TheJob, folder: TheFolder, path: str) -> StreamingResponse:
    """One of a script's files, by its `path` in the list."""
    files = _script_files(job, folder)
    try:
        files.locate(path)
    except FileNotFoundError as error:
        raise HTTPException(404, str(error)) from error
    name = quote(posixpath.basename(path), safe="")
    headers = {"Content-Disposition": f"attachment; filename*=UTF-8''{name}"}
    return StreamingResponse(files.read_pieces(path), 200, headers, "application/octet-stream")


def _script_files(job: Job, folder: RunFolder) -> ScriptFiles:
    if not job.spec.script or folder.filesystem.type_name != "local":
        raise HTTPException(404, "only a job that runs a script has files of its own")
    return ScriptFiles(folder.script_folder())


def _whole(parts: Iterable[str], headers: dict[str, str], media_type: str) -> Response:
    """Made before it is sent, so that a damaged file gives an error and not half an answer."""
    packer = zlib.compressobj(1)  # a million records take some tens of megabytes so
    packed = [*(packer.compress(part.encode()) for part in parts), packer.flush()]
    return StreamingResponse(map(zlib.decompressobj().decompress, packed), 200, headers, media_type)


def _saved_as(name: str) -> dict[str, str]:
    return {"Content-Disposition": f'attachment; filename="{name}"'}


def _in_batches(metrics: Iterable[Metric]) -> Iterator[list[Metric]]:
    remaining = iter(metrics)
    return iter(lambda: list(islice(remaining, 1000)), [])


def _as_json(metrics: Iterable[Metric]) -> Iterator[str]:
    yield '{"items":['
    for index, batch in enumerate(_in_batches(metrics)):
        yield "," * (index > 0) + ",".join(metric.model_dump_json() for metric in batch)
    yield "]}"


def _as_csv(metrics: Iterable[Metric], logged: list[str]) -> Iterator[str]:
    # With the prefix, no script's name is taken for a formula, or for one of ours.
    yield _csv_rows([[*_COLUMNS, *SCORES, *(f"logged.{name}" for name in logged), "overall_ratio"]])
    for batch in _in_batches(metrics):
        yield _csv_rows(
            [
                *(getattr(m, c) for c in _COLUMNS),
                *map(m.scores.get, SCORES),
                *map(m.logged.get, logged),
                m.overall_ratio,
            ]
            for m in batch
        )


def _csv_rows(rows: Iterable[list[object]]) -> str:
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue()
