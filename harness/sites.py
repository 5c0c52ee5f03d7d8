"""A hub and its sites, as real processes that start in moments."""

import json
import os
import pickle
import signal
import tempfile
import threading
import traceback
from contextlib import nullcontext, suppress
from pathlib import Path

import safetensors.torch
import torch

from gsbp_ray.exchange.hub.protocol.join_code import JoinCode
from gsbp_ray.exchange.hub.server.port import serve
from gsbp_ray.runs.recording.log_capture import log_to_stderr
from gsbp_ray.runs.store.hub_folder import MODEL_FILE, HubFolder
from gsbp_ray.spec.job import SitesSpec
from harness.ranks import DEADLINE_S, forkserver
from harness.service import wait_until


class Process:
    """Runs `function(*arguments, **keywords)`, on `host` if one is given."""

    def __init__(self, function, *arguments, host=None, **keywords):
        self._outcome = tempfile.NamedTemporaryFile()  # noqa: SIM115
        call = function, arguments, keywords
        self._process = forkserver.Process(target=_main, args=(call, host, self._outcome.name))
        self._process.start()
        self.pid = self._process.pid

    def result(self, deadline_s=DEADLINE_S):
        """Raises what the function raised."""
        self._process.join(deadline_s)
        assert self._process.exitcode == 0, f"it hung or crashed: {self._process.exitcode}"
        result = pickle.loads(Path(self._outcome.name).read_bytes())
        if isinstance(result, BaseException):
            raise result
        return result

    def signal(self, number):
        with suppress(ProcessLookupError):
            os.kill(self.pid, number)

    def kill(self):
        self._process.kill()
        self._process.join()


def _main(call, host, outcome):
    function, arguments, keywords = call
    torch.set_num_threads(1)
    try:
        with host.entered() if host else nullcontext():
            result = function(*arguments, **keywords)
    except BaseException as error:
        error.add_note(traceback.format_exc())
        result = error
    Path(outcome).write_bytes(pickle.dumps(result))
    os._exit(0)


def entries_in(home):
    """Those that a hub has recorded so far. A site's process can read them too."""
    path = home / "rounds.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return list(map(json.loads, lines))


class LiveHub:
    """It also ends the sites that were started through it."""

    def __init__(self, home, host=None, weights=None, **spec):
        self.folder, self._host, self._weights = HubFolder(Path(home)), host, weights
        self._spec, self._started = {"listen": "127.0.0.1:0"} | spec, []
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in self._started:
            process.kill()

    def start(self, reopens=False):
        """Again on its folder, and at the same port."""
        (self.folder.path / "join-code").unlink(missing_ok=True)
        self.process = Process(
            _serve, self.folder.path, self._spec, reopens, self._weights, host=self._host
        )
        self._started.append(self.process)
        self.code = wait_until(self.folder.read_code)
        self._spec["listen"] = str(JoinCode.parse(self.code).address)

    def site(self, function, *arguments, **keywords):
        """Its function takes the code first."""
        self._started.append(Process(function, self.code, *arguments, **keywords))
        return self._started[-1]

    def entries(self):
        return entries_in(self.folder.path)

    def await_round_with(self, sites):
        """One from now on, in which just these take part."""
        known = len(self.entries())
        return wait_until(
            lambda: [e for e in self.entries()[known:] if sorted(e["sites"]) == sites]
        )[0]

    def weights(self):
        return safetensors.torch.load_file(self.folder.path / MODEL_FILE)


def _serve(home, spec, reopens, weights):
    log_to_stderr()
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    serve(home, SitesSpec(**spec), stop, reopens=reopens, weights=weights)
