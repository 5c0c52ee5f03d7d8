"""Commands that need no running service."""

from pathlib import Path
from typing import Annotated

import typer

from gsbp_ray.cli.flags import (
    AllowedModules,
    AsJson,
    RayAddress,
    RuntimeEnv,
    SpecFile,
    StorageLocation,
)

app = typer.Typer()


@app.command()
def demo(
    keep: Annotated[
        bool, typer.Option("--keep", help="Leave the dashboard up afterwards.")
    ] = False,
) -> None:
    """Train a dense and a gsbp job on the built-in digits."""
    from gsbp_ray.cli.demo import run_demo

    raise typer.Exit(run_demo(keep))


@app.command()
def serve(
    host: Annotated[
        str, typer.Option(envvar="GSBP_HOST", help="Any but loopback needs GSBP_TOKEN.")
    ] = "127.0.0.1",
    port: Annotated[
        int, typer.Option(envvar="GSBP_PORT", min=0, max=65535, help="0 takes a free one.")
    ] = 8000,
    home: Annotated[
        Path | None,
        typer.Option(envvar="GSBP_HOME", help="Holds the job database. Default: ~/.gsbp."),
    ] = None,
    database: Annotated[
        str | None,
        typer.Option(metavar="URL", envvar="GSBP_DATABASE", help="postgresql://..., not SQLite."),
    ] = None,
    data_root: Annotated[
        list[Path] | None,
        typer.Option(envvar="GSBP_DATA_ROOT", help="Jobs read data only under these. Repeatable."),
    ] = None,
    allow_module: AllowedModules = None,
    ray_address: RayAddress = None,
    storage: StorageLocation = None,
    runtime_env: RuntimeEnv = None,
    allow_remote_code: Annotated[
        list[str] | None,
        typer.Option(
            metavar="MODEL",
            envvar="GSBP_ALLOW_REMOTE_CODE",
            help="The code that this Hugging Face model brings may be run. Repeatable.",
        ),
    ] = None,
) -> None:
    """Run the job service and its dashboard."""
    from gsbp_ray.cli.serve import access_for, run_service

    access = access_for(host, data_root or [], allow_module or [], allow_remote_code or [])
    run_service(host, port, home, database, access, ray_address, storage, runtime_env)


@app.command()
def train(
    spec: SpecFile,
    ray_address: RayAddress = None,
    storage: StorageLocation = None,
    runtime_env: RuntimeEnv = None,
) -> None:
    """Run one job to its end, without the service."""
    from gsbp_ray.cli.train import run_job

    raise typer.Exit(run_job(spec, ray_address, storage, runtime_env))


@app.command()
def inspect(
    spec: SpecFile,
    sheet: Annotated[
        Path | None,
        typer.Option(dir_okay=False, help="Write a picture of some samples, with their boxes."),
    ] = None,
    all_images: Annotated[
        bool, typer.Option("--all-images", help="Decode every image, however long that takes.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Say what a job would read, and what it would leave out. Needs no Ray."""
    from gsbp_ray.cli.inspection import run_inspection

    raise typer.Exit(run_inspection(spec, sheet, all_images, as_json))


@app.command()
def doctor(
    spec: Annotated[Path | None, typer.Argument(help="Also check what this job needs.")] = None,
    ray_address: RayAddress = None,
    storage: StorageLocation = None,
    runtime_env: RuntimeEnv = None,
    as_json: AsJson = False,
) -> None:
    """Check a cluster before a long run."""
    from gsbp_ray.cli.doctor import run_doctor

    raise typer.Exit(run_doctor(spec, ray_address, storage, runtime_env, as_json))


@app.command()
def predict(
    model: Annotated[Path, typer.Argument(help="An exported .safetensors file.")],
    images: Annotated[list[Path], typer.Argument(help="Image files.")],
    top: Annotated[int, typer.Option(min=1, help="A classifier's classes to show.")] = 1,
    threshold: Annotated[
        float, typer.Option(min=0, max=1, help="A detector's lowest score.")
    ] = 0.5,
    allow_module: AllowedModules = None,
    as_json: AsJson = False,
) -> None:
    """Run an exported model on images."""
    from gsbp_ray.cli.predict import run_prediction

    raise typer.Exit(run_prediction(model, images, top, threshold, allow_module or [], as_json))
