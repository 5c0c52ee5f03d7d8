"""What a service says about its jobs, in a form that can be stored and compared."""

import csv
import hashlib
import math
import socket
from contextlib import contextmanager

from harness.service import ENDED, serve


@contextmanager
def serve_without_ray(home, **environment):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))  # ours, and not listening
        address = f"http://127.0.0.1:{closed.getsockname()[1]}"
        flags = "--ray-address", address, "--allow-module", "tests.released.workload"
        with serve(home, *flags, **environment) as service:
            yield service


def answer(service, path):
    response = service.client.get(path)
    kind = response.headers["Content-Type"].partition(";")[0]
    if not response.is_success:
        return {"status": response.status_code}
    if kind == "application/json":
        return response.json(object_hook=_without_the_reason_to_wait)
    if kind == "text/csv":
        return list(csv.DictReader(response.text.splitlines()))
    if kind == "text/plain":
        return {"text": response.text, "position": response.headers.get("Log-Position")}
    return {"sha256": hashlib.sha256(response.content).hexdigest()}


def _without_the_reason_to_wait(document):
    """It names the port on which Ray is missing."""
    if "spec" in document and document.get("state") not in (None, *ENDED):
        del document["reason"]
    return document


def differences(then, now, place=""):
    """New keys are none."""
    if isinstance(then, dict) and isinstance(now, dict):
        for key, value in then.items():
            if key in now:
                yield from differences(value, now[key], f"{place}.{key}")
            else:
                yield f"{place}.{key} is gone"
    elif isinstance(then, list) and isinstance(now, list) and len(then) == len(now):
        for index, pair in enumerate(zip(then, now, strict=True)):
            yield from differences(*pair, f"{place}[{index}]")
    elif not (then == now or _equal_but_for_rounding(then, now)):
        yield f"{place} was {then!r}, and is {now!r}"


def _equal_but_for_rounding(then, now):
    """A comparison's figures are computed for each answer, in double precision."""
    return type(then) is type(now) is float and math.isclose(then, now, rel_tol=1e-12)
