"""Commands that need no running service."""

from pathlib import Path
from typing import Annotated

import typer

from gsbp_ray.cli.flags import (
    AllowedModules,
    AllowedRemoteCode,
    AsJson,
    RayAddress,
    RuntimeEnv,
    SpecFile,
    StorageLocation,
)
from gsbp_ray.extras import is_light_install
from gsbp_ray.script.job import DDP_TIMEOUT_S
from gsbp_ray.spec.decisions import MAX_DELAY, MAX_EVERY
from gsbp_ray.spec.methods import MAX_RATIO
from gsbp_ray.spec.sites import DEFAULT_GRACE_S, DEFAULT_LISTEN, MAX_SITES

app = typer.Typer()
_IS_LIGHT = is_light_install()  # its help lists only what it can run


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    command: Annotated[
        list[str], typer.Argument(metavar="-- COMMAND...", help="Such as torchrun train.py.")
    ],
    ratio: Annotated[
        str | None,
        typer.Option(metavar="NUMBER|auto", help="How many times fewer bytes. Default: 100."),
    ] = None,
    every: Annotated[
        int | None, typer.Option(min=1, max=MAX_EVERY, help="Exchange every so many steps.")
    ] = None,
    delay: Annotated[
        int | None,
        typer.Option(min=0, max=MAX_DELAY, help="The steps that an exchange may run beside."),
    ] = None,
    method: Annotated[str, typer.Option(help="With dense, DDP stays as it is.")] = "gsbp",
    option: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="One of the method's own. Repeatable."),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="Of the method's random draws.")] = 0,
    workers_per_replica: Annotated[
        int | None,
        typer.Option(min=1, help="So many ranks average uncompressed. Default: those of a node."),
    ] = None,
    timeout_s: Annotated[
        float, typer.Option(min=1, help="How long a rank waits for its peers, as under DDP.")
    ] = DDP_TIMEOUT_S,
    join: Annotated[
        str | None,
        typer.Option(metavar="CODE", envvar="GSBP_JOIN", help="Be a site of this hub's run."),
    ] = None,
) -> None:
    """Run a training command with its DDP compressed, and no file edited."""
    from gsbp_ray.cli.run import run_compressed

    plan = {"ratio": ratio, "every": every, "delay": delay}
    settings = {"method": method, "seed": seed, "workers_per_replica": workers_per_replica, **plan}
    raise typer.Exit(run_compressed(command, settings, option or [], join, timeout_s))


@app.command(hidden=_IS_LIGHT)
def demo(
    keep: Annotated[
        bool, typer.Option("--keep", help="Leave the dashboard up afterwards.")
    ] = False,
) -> None:
    """Train a dense and a gsbp job on the built-in digits."""
    from gsbp_ray.cli.demo import run_demo

    raise typer.Exit(run_demo(keep))


@app.command(hidden=_IS_LIGHT)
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
    script_root: Annotated[
        list[Path] | None,
        typer.Option(
            envvar="GSBP_SCRIPT_ROOT", help="Jobs may run the scripts under these. Repeatable."
        ),
    ] = None,
    allow_env: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME",
            envvar="GSBP_ALLOW_ENV",
            help="A script's spec may set this variable; * is a wildcard. Repeatable.",
        ),
    ] = None,
    allow_module: AllowedModules = None,
    ray_address: RayAddress = None,
    storage: StorageLocation = None,
    runtime_env: RuntimeEnv = None,
    allow_remote_code: AllowedRemoteCode = None,
) -> None:
    """Run the job service and its dashboard."""
    from gsbp_ray.cli.serve import access_for, run_service

    access = access_for(
        host,
        data_root or [],
        script_root or [],
        allow_module or [],
        allow_remote_code or [],
        allow_env or [],
    )
    run_service(host, port, home, database, access, ray_address, storage, runtime_env)


@app.command(hidden=_IS_LIGHT)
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
def hub(
    home: Annotated[
        Path,
        typer.Option(
            file_okay=False, help="Holds the code and the run. A hub continues what is there."
        ),
    ] = Path("gsbp-hub"),
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Other machines need one such as 0.0.0.0:7070.")
    ] = DEFAULT_LISTEN,
    sites: Annotated[
        int, typer.Option(min=1, max=MAX_SITES, help="The run starts once so many are here.")
    ] = 2,
    advertise: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="The address for the code, as sites know it."),
    ] = None,
    grace: Annotated[
        float,
        typer.Option(
            metavar="SECONDS", min=0.1, max=3600, help="How long a silent site is waited for."
        ),
    ] = DEFAULT_GRACE_S,
    continues: Annotated[
        bool, typer.Option("--continue", help="Open a run again that has ended.")
    ] = False,
    weights: Annotated[
        Path | None,
        typer.Option(
            exists=True,
            help="The sites' first weights, as a .safetensors file or a folder of them. "
            "What is there is not sent.",
        ),
    ] = None,
    status: Annotated[
        bool, typer.Option("--status", help="Only print how the run in --home is doing.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Be the meeting point of scripts on several machines. Prints the code for GSBP_JOIN."""
    from gsbp_ray.cli.hub import print_status, run_hub

    if status:
        print_status(home, as_json)
    elif as_json:
        raise typer.BadParameter("--json goes with --status")
    else:
        run_hub(home, listen, advertise, sites, grace, continues, weights)


@app.command(hidden=_IS_LIGHT)
def join(
    code: Annotated[str, typer.Argument(envvar="GSBP_JOIN", help="The job's join code.")],
    arguments: Annotated[
        list[str] | None, typer.Argument(metavar="[-- ARGUMENTS...]", help="For --script.")
    ] = None,
    script: Annotated[
        Path | None,
        typer.Option(exists=True, dir_okay=False, help="This machine's copy of the job's script."),
    ] = None,
    data: Annotated[
        Path | None,
        typer.Option(exists=True, help="This machine's data, in place of the job's data.path."),
    ] = None,
    model: Annotated[
        Path | None,
        typer.Option(exists=True, help="Its copy of the job's model folder or weights file."),
    ] = None,
    workers: Annotated[
        int | None,
        typer.Option(min=1, max=1024, help="Default: all that the GPUs hold, or else one."),
    ] = None,
    gpus_per_worker: Annotated[
        float | None, typer.Option(min=0.01, max=1, help="Such as 0.5, for two workers on a GPU.")
    ] = None,
    data_root: Annotated[
        list[Path] | None,
        typer.Option(exists=True, help="A further folder that the data refers to. Repeatable."),
    ] = None,
    allow_module: AllowedModules = None,
    allow_remote_code: AllowedRemoteCode = None,
    ray_address: RayAddress = None,
    storage: StorageLocation = None,
    shard: Annotated[
        bool, typer.Option("--shard", help="Split the model over this site's workers.")
    ] = False,
) -> None:
    """Add this machine to a job that has sites, and train until that ends."""
    from gsbp_ray.cli.join import Joiner, run_join

    allowed = data_root or [], allow_module or [], allow_remote_code or []
    joiner = Joiner(data, model, *allowed, workers, gpus_per_worker, script, arguments or [], shard)
    raise typer.Exit(run_join(code, joiner, ray_address, storage))


@app.command()
def plan(
    spec: Annotated[
        Path | None, typer.Argument(metavar="[SPEC]", help="A job spec, which flags overrule.")
    ] = None,
    parameters: Annotated[
        float | None, typer.Option(min=1, max=1e14, help="How many are trained, such as 7e9.")
    ] = None,
    nodes: Annotated[int | None, typer.Option(min=2, max=MAX_SITES, help="Or sites.")] = None,
    gpus: Annotated[int | None, typer.Option(min=1, max=1024, help="In each. Default: 1.")] = None,
    step_s: Annotated[
        float | None, typer.Option(min=1e-6, max=1e6, help="A step on one node, without exchange.")
    ] = None,
    mbit: Annotated[
        float | None, typer.Option(min=1e-3, max=1e9, help="A node's link, each way.")
    ] = None,
    latency_ms: Annotated[
        float | None, typer.Option(min=0, max=1e6, help="Of a round trip. Default: 0.")
    ] = None,
    ratio: Annotated[
        float | None,
        typer.Option(min=1, max=MAX_RATIO, help="Default: 100. The plan of auto is shown too."),
    ] = None,
    every: Annotated[int | None, typer.Option(min=1, max=MAX_EVERY, help="Default: 1.")] = None,
    delay: Annotated[int | None, typer.Option(min=0, max=MAX_DELAY, help="Default: 0.")] = None,
    bf16: Annotated[bool, typer.Option("--bf16", help="The weights are bf16, not fp32.")] = False,
    hub: Annotated[
        bool | None, typer.Option(help="Sites meet at a hub, by default; else it is one cluster.")
    ] = None,
    shard: Annotated[
        bool | None, typer.Option(help="FSDP splits the model in each node, by default.")
    ] = None,
    share_state: Annotated[
        bool, typer.Option("--share-state", help="Only gsbp's state is split in each node.")
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Estimate a run's memory, bytes and speed before it begins."""
    from gsbp_ray.cli.plan import print_plan

    sizes = {"parameters": parameters, "nodes": nodes, "gpus": gpus, "step_s": step_s}
    link = {"mbit": mbit, "latency_ms": latency_ms, "ratio": ratio, "every": every, "delay": delay}
    memory = {"shard": shard, "share_state": share_state or None, "dtype": "bf16" if bf16 else None}
    print_plan(spec, {**sizes, **link, **memory, "has_hub": hub}, as_json)


@app.command(hidden=_IS_LIGHT)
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
    join: Annotated[
        str | None, typer.Option(metavar="CODE", help="Check the link to this hub instead.")
    ] = None,
    torchrun: Annotated[
        bool,
        typer.Option(
            "--torchrun", help="Check instead that other nodes could reach a script here."
        ),
    ] = False,
    as_json: AsJson = False,
) -> None:
    """Check a cluster, or the link to a hub, before a long run."""
    from gsbp_ray.cli.doctor import report, run_doctor
    from gsbp_ray.doctor.host_check import check_host
    from gsbp_ray.doctor.link_check import check_link

    if torchrun:
        raise typer.Exit(report(iter([check_host()]), as_json))
    if join is not None:
        raise typer.Exit(report(check_link(join), as_json))
    raise typer.Exit(run_doctor(spec, ray_address, storage, runtime_env, as_json))


@app.command(hidden=_IS_LIGHT)
def predict(
    model: Annotated[Path, typer.Argument(help="An exported file or folder, or a run's folder.")],
    inputs: Annotated[
        list[str], typer.Argument(help="Image files, or a language model's prompts.")
    ],
    top: Annotated[int, typer.Option(min=1, help="A classifier's classes to show.")] = 1,
    threshold: Annotated[
        float, typer.Option(min=0, max=1, help="A detector's lowest score.")
    ] = 0.5,
    max_tokens: Annotated[
        int, typer.Option(min=1, help="A language model's longest answer.")
    ] = 256,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue each prompt, without the chat template.")
    ] = False,
    allow_module: AllowedModules = None,
    allow_remote_code: AllowedRemoteCode = None,
    as_json: AsJson = False,
) -> None:
    """Run an exported model on images, or on prompts."""
    from gsbp_ray.cli import predict

    if folder := predict.language_folder(model):
        predict.run_generation(folder, inputs, max_tokens, raw, allow_remote_code or [], as_json)
        return
    images, modules = list(map(Path, inputs)), allow_module or []
    raise typer.Exit(predict.run_prediction(model, images, top, threshold, modules, as_json))
