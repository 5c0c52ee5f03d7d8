"""A client of Ray's Jobs REST API. Unlike Ray's own, it has timeouts and a token of its own."""

import json
import os
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx

from gsbp_ray.cluster.head.embedded import embedded_head
from gsbp_ray.errors import SetupError
from gsbp_ray.records.causes import STOPS, Cause, Reason
from gsbp_ray.records.run import Result
from gsbp_ray.runs.launch import Launch
from gsbp_ray.runs.recording.log_capture import strip_ansi
from gsbp_ray.runs.storage import Storage

_ENDED = ("SUCCEEDED", "FAILED", "STOPPED")
_FORGOTTEN = "FORGOTTEN"  # a status of our own
# The driver's last line, which is all there is where it could not write its result.
_LAST_WORDS = re.compile(r"^[\d :-]+The job (succeeded|failed|stopped)(?:\.|: (.*))$", re.MULTILINE)

Nodes = Sequence[Mapping[str, float]]  # each node's resources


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

    def submit(self, storage: Storage, launch: Launch) -> None:
        """Safe to repeat. A launch that Ray refuses gets its result at once."""
        arguments = storage.location, launch.folder.id, str(launch.run.launch)
        if refusal := self.start(launch.ray_job_id, "gsbp_ray.cluster.driver", *arguments):
            launch.write_result(Result(state="failed", cause=Cause.JOB_ERROR, reason=refusal))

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

    def ended(self, submission_id: str) -> Mapping[str, Any] | None:
        """Ray's record of a job, once it has ended."""
        response = self._request("GET", f"/api/jobs/{submission_id}")
        if response.status_code == 404:
            restart = f"the Ray head was restarted{' alone or with the service' * self.is_embedded}"
            return {"status": _FORGOTTEN, "message": restart}
        job = self._json(response)
        return job if job["status"] in _ENDED else None

    def log(self, submission_id: str) -> str:
        response = self._request("GET", f"/api/jobs/{submission_id}/logs")
        return strip_ansi(response.json()["logs"]) if response.is_success else ""

    def why_it_ended(self, job: Mapping[str, Any], launch: Launch) -> Result | Reason:
        """For a launch that has left no result. `job` is what `ended` returned."""
        if job["status"] == _FORGOTTEN:
            return Reason(Cause.DRIVER_LOST, job["message"])
        if job["status"] == "STOPPED":
            return Reason(Cause.TERMINATED, STOPS[Cause.TERMINATED])
        log, had_started = self.log(launch.ray_job_id), True
        if said := _LAST_WORDS.findall(log):
            state, reason = said[-1]
            cause = Cause.STORAGE if reason.startswith("the storage ") else None
            return Result.model_validate({"state": state, "cause": cause, "reason": reason or None})
        with suppress(OSError, ValueError):
            if not (had_started := bool(launch.read_heartbeat())):  # so it kept no log of its own
                launch.folder.add_log(log or f"{job['message']}\n")
        return _why_the_driver_died(job, log, had_started)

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


def _why_the_driver_died(job: Mapping[str, Any], log: str, had_started: bool) -> Reason:
    code = job.get("driver_exit_code")
    if code and not 0 < code < 128:
        return Reason(Cause.DRIVER_LOST, f"the job's driver was killed by signal {abs(code) % 128}")
    last_line = (log if code else strip_ansi(job["message"] or "")).strip().rpartition("\n")[2]
    text = f"the job's driver failed{f' with exit code {code}' if code else ''}: {last_line}"
    return Reason(Cause.DRIVER_LOST if had_started else Cause.JOB_ERROR, text)
