"""A client of Ray's Jobs REST API. Unlike Ray's own, it has timeouts and a token of its own."""

import json
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from gsbp_ray.cluster.head import embedded_head
from gsbp_ray.errors import SetupError
from gsbp_ray.runs.folder import RunFolder
from gsbp_ray.runs.log_capture import strip_ansi
from gsbp_ray.runs.storage import Storage
from gsbp_ray.spec.records import Result, Run

_ENDED = ("SUCCEEDED", "FAILED", "STOPPED")
# The driver's last line, which is all there is where it could not write its result.
_LAST_WORDS = re.compile(r"^[\d :-]+The job (succeeded|failed|stopped)(?:\.|: (.*))$", re.MULTILINE)

Nodes = Sequence[Mapping[str, float]]  # each node's resources


@dataclass(frozen=True)
class Lost:
    """A launch has ended through no fault of the job, which can go on from its checkpoint."""

    cause: str


class RayUnavailableError(RuntimeError):
    """The cluster cannot be reached, or does not let us in. That may pass."""


class RayJobs:
    def __init__(
        self,
        address: str,
        token: str | None,
        runtime_env: Mapping[str, Any],
        token_path: Path | None = None,
    ) -> None:
        self.address = str(httpx.URL(address).copy_with(userinfo=b""))  # it is shown to users
        self._runtime_env = runtime_env
        # Set for an embedded head only.
        self.token_path = token_path
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        self._client = httpx.Client(
            base_url=address, headers=headers, timeout=30, trust_env=token_path is None
        )

    @property
    def is_embedded(self) -> bool:
        return self.token_path is not None

    def submit(self, storage: Storage, folder: RunFolder, run: Run) -> None:
        """Safe to repeat. A job that Ray refuses gets its result at once."""
        arguments = "gsbp_ray.cluster.driver", storage.location, folder.id, str(run.launch)
        if refusal := self.start(_submission_id(folder, run), *arguments):
            folder.write_result(Result(state="failed", reason=refusal))

    def start(self, submission_id: str, module: str, *arguments: str) -> str | None:
        """Runs a Python module as a Ray job. Returns Ray's refusal, if it refuses."""
        body = {
            "entrypoint": shlex.join(["python", "-m", module, *arguments]),
            "submission_id": submission_id,
            "runtime_env": self._runtime_env,
        }
        response = self._request("POST", "/api/jobs/", json=body, timeout=120)
        if response.is_success or "already exists" in response.text:
            return None
        cause = response.text.strip().rpartition("\n")[2]
        if response.is_server_error:  # as from a head that is still starting
            raise RayUnavailableError(f"Ray at {self.address} cannot take jobs: {cause}")
        return f"Ray refused the job: {cause}"

    def stop(self, submission_id: str) -> None:
        self._request("POST", f"/api/jobs/{submission_id}/stop")

    def ended(self, submission_id: str) -> Mapping[str, Any] | Lost | None:
        """Ray's record of a job, once it has ended."""
        response = self._request("GET", f"/api/jobs/{submission_id}")
        if response.status_code == 404:
            return Lost(
                f"the Ray head was restarted{' alone or with the service' * self.is_embedded}"
            )
        job = self._json(response)
        return job if job["status"] in _ENDED else None

    def log(self, submission_id: str) -> str:
        response = self._request("GET", f"/api/jobs/{submission_id}/logs")
        return strip_ansi(response.json()["logs"]) if response.is_success else ""

    def ending(self, folder: RunFolder, run: Run) -> Result | Lost | None:
        """How the run's latest launch has ended, if it has."""
        if result := folder.read_result():
            return result
        job = self.ended(_submission_id(folder, run))
        if job is None or isinstance(job, Lost):
            return job
        if result := folder.read_result():
            return result
        if job["status"] == "STOPPED":
            return Result(state="stopped", reason="stopped through Ray")
        log = self.log(_submission_id(folder, run))
        if folder.read_heartbeat() is None:  # the driver never came to keep its own log
            with suppress(OSError):
                folder.add_log(log or f"{job['message']}\n")
        if said := _LAST_WORDS.findall(log):
            return Result(state=said[-1][0], reason=said[-1][1] or None)
        return _why_it_ended(job, log, had_started=folder.read_heartbeat() is not None)

    def nodes(self, timeout_s: float = 30) -> Nodes:
        """The living ones."""
        response = self._request("GET", "/api/v0/nodes?limit=10000", timeout=timeout_s)
        nodes = self._json(response)["data"]["result"]["result"]
        if alive := [node["resources_total"] for node in nodes if node["state"] == "ALIVE"]:
            return alive
        raise RayUnavailableError(f"Ray at {self.address} has no living node")

    def close(self) -> None:
        self._client.close()

    def _request(self, method: str, path: str, **arguments: Any) -> httpx.Response:
        try:
            response = self._client.request(method, path, **arguments)
        except httpx.TransportError as error:
            raise RayUnavailableError(f"cannot reach Ray at {self.address}: {error}") from error
        if response.status_code in (401, 403):
            raise RayUnavailableError(
                f"Ray at {self.address} wants its token: set RAY_AUTH_TOKEN or RAY_AUTH_TOKEN_PATH"
            )
        if response.status_code in (502, 503, 504):
            raise RayUnavailableError(f"Ray at {self.address} answered {response.status_code}")
        return response

    def _json(self, response: httpx.Response) -> Any:
        try:
            return response.raise_for_status().json()
        except (httpx.HTTPStatusError, json.JSONDecodeError) as error:
            raise RayUnavailableError(
                f"{self.address} answered {response.status_code}, and not as Ray's dashboard does"
            ) from error


@contextmanager
def connect(
    address: str | None, storage: Storage, runtime_env: Mapping[str, Any] | None = None
) -> Iterator[RayJobs]:
    """The cluster at `address`, or else an embedded head that lasts as long as the block."""
    runtime_env = dict(runtime_env or {})
    with ExitStack() as stack:
        if address is None:
            # A runtime environment may change what jobs import, so those start afresh.
            head = stack.enter_context(embedded_head(storage.location, not runtime_env))
            runtime_env["env_vars"] = {**head.job_variables, **runtime_env.get("env_vars", {})}
            jobs = RayJobs(head.address, head.token_path.read_text(), runtime_env, head.token_path)
        elif re.fullmatch(r"https?://([^\s/@]+@)?(\[[\w:]+]|[\w.-]+)(:\d{1,5})?(/\S*)?", address):
            jobs = RayJobs(address, _cluster_token(), runtime_env)
        else:
            raise SetupError(
                f"--ray-address is Ray's dashboard address, such as http://head:8265, not {address}"
            )
        stack.callback(jobs.close)
        yield jobs


def _cluster_token() -> str | None:
    """From where Ray's own client takes it."""
    if token := os.environ.get("RAY_AUTH_TOKEN"):
        return token.strip()
    if path := os.environ.get("RAY_AUTH_TOKEN_PATH"):
        return Path(path).read_text().strip()
    default = Path.home() / ".ray" / "auth_token"
    return default.read_text().strip() if default.exists() else None


def _submission_id(folder: RunFolder, run: Run) -> str:
    return f"gsbp-{folder.id}-{run.launch}"


def _why_it_ended(job: Mapping[str, Any], log: str, had_started: bool) -> Result | Lost:
    code = job.get("driver_exit_code")
    if code and not 0 < code < 128:
        return Lost(f"the job's driver was killed by signal {abs(code) % 128}")
    last_line = (log if code else strip_ansi(job["message"] or "")).strip().rpartition("\n")[2]
    cause = f"the job's driver failed{f' with exit code {code}' if code else ''}: {last_line}"
    return Lost(cause) if had_started else Result(state="failed", reason=cause)
