"""Arguments and flags that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

SpecFile = Annotated[Path, typer.Argument(metavar="SPEC", help="A job spec, in YAML or JSON.")]
JobId = Annotated[str, typer.Argument(metavar="ID", help="The job's id.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Wait = Annotated[
    bool, typer.Option("--wait", help="Follow it to its end. Exits with 1 unless it succeeds.")
]
Url = Annotated[
    str | None,
    typer.Option(
        "--url", metavar="URL", envvar="GSBP_URL", help="The service. Default: port 8000 here."
    ),
]
RayAddress = Annotated[
    str | None,
    typer.Option(
        metavar="URL",
        envvar="GSBP_RAY_ADDRESS",
        help="A cluster's dashboard, such as http://head:8265. Without it, Ray runs embedded.",
    ),
]
StorageLocation = Annotated[
    str | None,
    typer.Option(
        metavar="URI",
        envvar="GSBP_STORAGE",
        help="Where runs are kept: a folder or s3:// address. Default: runs/ in the home.",
    ),
]
RuntimeEnv = Annotated[
    Path | None,
    typer.Option(
        envvar="GSBP_RUNTIME_ENV",
        exists=True,
        dir_okay=False,
        help="A Ray runtime environment, in YAML or JSON, for every job.",
    ),
]
AllowedModules = Annotated[
    list[str] | None,
    typer.Option(
        metavar="MODULE", envvar="GSBP_ALLOW_MODULE", help="Its code may be run. Repeatable."
    ),
]
AllowedRemoteCode = Annotated[
    list[str] | None,
    typer.Option(
        metavar="MODEL",
        envvar="GSBP_ALLOW_REMOTE_CODE",
        help="The code that this Hugging Face model brings may be run. Repeatable.",
    ),
]
