"""`gsbp hub`."""

import json
import signal
import sys
import threading
from pathlib import Path

from pydantic import ValidationError

from gsbp_ray.cli.hub_status import StatusDisplay, as_lines
from gsbp_ray.errors import SetupError
from gsbp_ray.exchange.hub.protocol.join_code import JoinCode
from gsbp_ray.runs.recording.log_capture import log_to_stderr
from gsbp_ray.runs.store.files import DamagedFileError
from gsbp_ray.runs.store.hub_folder import CODE_FILE, MODEL_FILE, HubFolder
from gsbp_ray.spec.job import SitesSpec
from gsbp_ray.spec.reading import field_errors
from gsbp_ray.spec.sites import Address


def print_status(home: Path, as_json: bool) -> None:
    folder = HubFolder(home)
    try:
        status = folder.read_status() if folder.read_keys() else None
    except DamagedFileError as error:
        raise SetupError(f"{error}. A hub that starts on this folder writes it anew.") from error
    if not status:
        raise SetupError(f"no hub has run in {home}: pass its folder as --home")
    if not (is_running := folder.is_held()):
        for site in status.sites:
            site.state = site.state if site.state in ("left", "refused", "removed") else "absent"
    if as_json:
        print(json.dumps({"is_running": is_running} | status.model_dump(), indent=2))
    else:
        print(
            *as_lines(status), *["No hub is running on this folder."] * (not is_running), sep="\n"
        )


def run_hub(
    home: Path,
    listen: str,
    advertise: str | None,
    sites: int,
    grace_s: float,
    continues: bool,
    weights: Path | None,
) -> None:
    from gsbp_ray.exchange.hub.server.port import serve  # which loads torch

    try:
        spec = SitesSpec(listen=listen, advertise=advertise, min=sites, grace_s=grace_s)
    except ValidationError as error:
        raise SetupError("; ".join(text for *_, text in field_errors(error))) from error

    def announce(code: JoinCode) -> None:
        print(code.reveal(), flush=True)
        reach = f"Sites will connect to {code.address}"
        if Address.parse(listen).is_wildcard and not advertise:
            reach += "; if they know this machine by another address, put that after the @"
        print(f"That is the join code, also kept in {home / CODE_FILE}. {reach}.", file=sys.stderr)

    stop = threading.Event()
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda *_: stop.set())
    with StatusDisplay(sites) as display:
        log_to_stderr()  # which the display has taken over
        serve(home, spec, stop, announce, reopens=continues, show=display.show, weights=weights)
    if (home / MODEL_FILE).exists():
        print(f"The global weights are in {home / MODEL_FILE}.", file=sys.stderr)
