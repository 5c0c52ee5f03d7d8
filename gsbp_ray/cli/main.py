"""The `gsbp` command. Each subcommand imports its code when run, so that --help is quick."""

import io
import signal
import sys
from typing import Annotated

import typer

from gsbp_ray import __version__
from gsbp_ray.cli import local_commands, service_commands
from gsbp_ray.errors import SetupError
from gsbp_ray.extras import is_light_install, needs_whole_install

app = typer.Typer(
    help="Data-parallel training on Ray that sends 100 times fewer bytes.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(local_commands.app)
app.add_typer(service_commands.app)


def _print_version(asked: bool) -> None:
    if asked:
        print(__version__)
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    # End as on Ctrl-C, with every clean-up.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a job's name may not fit the locale
    try:
        app()
    except (SetupError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
    except ModuleNotFoundError as error:
        if not is_light_install():
            raise
        print(f"error: {needs_whole_install(error.name)}", file=sys.stderr)
        sys.exit(2)
