"""A job's hub: a process beside the driver, so that it outlives the job's own workers."""

import subprocess
import sys
from pathlib import Path

import ray

from gsbp_ray.errors import SetupError
from gsbp_ray.spec.job import SitesSpec
from gsbp_ray.spec.sites import Address


class JobHub:
    def __init__(self, home: Path, spec: SitesSpec) -> None:
        self._command = (
            sys.executable,
            "-m",
            "gsbp_ray.exchange.hub.server",
            str(home),
            spec.model_dump_json(),
        )
        listen = Address.parse(spec.listen)
        # For the job's own workers, which the advertised address may not serve.
        self.address = (
            listen._replace(host=ray.util.get_node_ip_address()) if listen.is_wildcard else listen
        )
        self._start()

    def keep_running(self) -> None:
        if (code := self._process.poll()) is None:
            return
        if code >= 0:
            reason = self._process.communicate()[0].strip()
            raise SetupError(reason or "the job's hub failed, and the log says how")
        self._start()

    def close(self) -> None:
        """After the run's end, it first gives the other sites their final weights."""
        if self._process.poll() is None:
            self._process.communicate()

    def _start(self) -> None:
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(self._command, stdin=pipe, stdout=pipe, text=True)
