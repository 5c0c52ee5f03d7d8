"""`gsbp hub`."""

import signal
import sys
import threading
from pathlib import Path

from pydantic import ValidationError

from gsbp_ray.errors import SetupError
from gsbp_ray.exchange.hub.protocol.join_code import JoinCode
from gsbp_ray.exchange.hub.server.port import serve
from gsbp_ray.runs.recording.log_capture import log_to_stderr
from gsbp_ray.runs.store.hub_folder import CODE_FILE, MODEL_FILE
from gsbp_ray.spec.job import SitesSpec
from gsbp_ray.spec.reading import field_errors
from gsbp_ray.spec.sites import Address


def run_hub(home: Path, listen: str, advertise: str | None, sites: int, grace_s: float) -> None:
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

    log_to_stderr()
    stop = threading.Event()
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda *_: stop.set())
    serve(home, spec, stop, announce)
    if (home / MODEL_FILE).exists():
        print(f"The global weights are in {home / MODEL_FILE}.", file=sys.stderr)
