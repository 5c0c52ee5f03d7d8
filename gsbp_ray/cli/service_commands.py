"""Commands that talk to a running service."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gsbp_ray.cli.flags import AsJson, JobId, SpecFile, Url, Wait
from gsbp_ray.errors import SetupError

if TYPE_CHECKING:
    from gsbp_ray.cli.remote import Remote

app = typer.Typer()


@contextmanager
def _service(url: str | None, as_json: bool) -> Iterator["Remote"]:
    from gsbp_api.client import Client, ServiceError
    from gsbp_ray.cli.remote import Remote

    try:
        with Client(url) as client:
            yield Remote(client, as_json)
    except ServiceError as error:
        raise SetupError(str(error)) from error


@app.command()
def submit(spec: SpecFile, wait: Wait = False, url: Url = None, as_json: AsJson = False) -> None:
    """Queue a job on the service, and print its id."""
    with _service(url, as_json) as service:
        raise typer.Exit(service.submit(spec, wait))


@app.command("list")
def list_jobs(
    state: Annotated[list[str] | None, typer.Option(help="Only these. Repeatable.")] = None,
    name: Annotated[str | None, typer.Option(help="A part of the name.")] = None,
    limit: Annotated[int, typer.Option(min=1)] = 20,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """List jobs, newest first."""
    with _service(url, as_json) as service:
        service.list_jobs(state or [], name, limit)


@app.command()
def show(
    some_id: Annotated[str, typer.Argument(metavar="ID", help="A job's or a comparison's id.")],
    wait: Wait = False,
    bandwidth_mbit: Annotated[
        float | None, typer.Option(help="Project a comparison's times for this link.")
    ] = None,
    added_latency_ms: Annotated[
        float | None, typer.Option(help="Project them for a round trip that is so much longer.")
    ] = None,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Show a job or a comparison."""
    with _service(url, as_json) as service:
        raise typer.Exit(service.show(some_id, wait, bandwidth_mbit, added_latency_ms))


@app.command()
def logs(
    job_id: JobId,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Until the job ends.")] = False,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Print a job's log."""
    with _service(url, as_json) as service:
        service.logs(job_id, follow)


@app.command()
def stop(
    job_id: JobId,
    wait: Annotated[bool, typer.Option("--wait", help="Until it has stopped.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Without a checkpoint.")] = False,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Stop a job or a comparison. A running job saves a checkpoint first."""
    with _service(url, as_json) as service:
        raise typer.Exit(service.stop(job_id, force, wait))


@app.command()
def resume(
    job_id: JobId,
    workers: Annotated[int | None, typer.Option(help="Continue with this many.")] = None,
    wait: Wait = False,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Continue a job from its last checkpoint, or run what a comparison lacks."""
    with _service(url, as_json) as service:
        raise typer.Exit(service.resume(job_id, workers, wait))


@app.command()
def compare(
    spec: SpecFile,
    method: Annotated[
        list[str] | None, typer.Option(help="Repeatable. Default: the spec's.")
    ] = None,
    ratio: Annotated[
        list[str] | None, typer.Option(help="A number, or auto. Repeatable. Default: the spec's.")
    ] = None,
    seed: Annotated[list[int] | None, typer.Option(help="Repeatable. Default: three.")] = None,
    target: Annotated[
        float | None, typer.Option(help="The score to time: from 0 to 1, or a loss.")
    ] = None,
    wait: Annotated[bool, typer.Option(help="Follow it, and print the result.")] = True,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Run a spec across methods, ratios and seeds, against dense."""
    with _service(url, as_json) as service:
        raise typer.Exit(service.compare(spec, method, ratio, seed, target, wait))


@app.command()
def export(
    source: Annotated[
        str, typer.Argument(metavar="ID", help="A job's or a comparison's id, or a run's folder.")
    ],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output",
            "-o",
            help="Default: ID.safetensors; for a language model or a script, the folder ID.",
        ),
    ] = None,
    best: Annotated[bool, typer.Option("--best", help="The best model, not the last.")] = False,
    merge: Annotated[
        bool, typer.Option("--merge", help="Add a LoRA adapter into its base, as a whole model.")
    ] = False,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Save a job's model, a script's files, or a comparison as HTML. A folder needs no service."""
    from gsbp_ray.cli.export import export_run, is_a_run_folder

    if is_a_run_folder(source):
        path = export_run(source, output, best, merge)
    else:
        with _service(url, as_json) as service:
            path = service.export(source, output, best, merge)
    print(json.dumps({"path": str(path)}) if as_json else path)


@app.command("add-seeds")
def add_seeds(
    comparison_id: Annotated[str, typer.Argument(metavar="ID", help="A comparison's id.")],
    count: Annotated[int, typer.Option(min=1)] = 2,
    wait: Wait = False,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Run a comparison on further seeds."""
    with _service(url, as_json) as service:
        raise typer.Exit(service.add_seeds(comparison_id, count, wait))


@app.command()
def delete(
    some_id: Annotated[str, typer.Argument(metavar="ID", help="A job's or a comparison's id.")],
    with_jobs: Annotated[
        bool, typer.Option("--with-jobs", help="Delete a comparison's jobs too.")
    ] = False,
    force: Annotated[bool, typer.Option("--force", help="Even a run of a comparison.")] = False,
    url: Url = None,
    as_json: AsJson = False,
) -> None:
    """Delete a job with its models and checkpoints, or a comparison. It must have ended."""
    with _service(url, as_json) as service:
        service.delete(some_id, with_jobs, force)
