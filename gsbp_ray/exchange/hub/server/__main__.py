"""A job's hub, which ends when its input does.

python -m gsbp_ray.exchange.hub.server HOME SITES_SPEC
"""

import os
import sys
import threading
from pathlib import Path

from gsbp_ray.errors import SetupError
from gsbp_ray.exchange.hub.server.port import serve
from gsbp_ray.runs.recording.log_capture import log_to_stderr
from gsbp_ray.spec.job import SitesSpec


def main(home: str, spec: str) -> None:
    log_to_stderr()
    stop = threading.Event()

    def await_end_of_input() -> None:
        os.read(0, 1)
        stop.set()

    threading.Thread(target=await_end_of_input, daemon=True).start()
    try:
        serve(Path(home), SitesSpec.model_validate_json(spec), stop, is_of_job=True)
    except (SetupError, OSError) as error:
        print(error)
        sys.exit(2)


if __name__ == "__main__":
    main(*sys.argv[1:])
