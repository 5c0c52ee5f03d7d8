"""A typed client of the service."""

import os
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self, TypeVar
from urllib.parse import quote

import httpx

from gsbp_api.comparisons.schemas import Comparison
from gsbp_api.schemas import DecisionList, FileList, Job, JobPage, MetricSeries, ModelList
from gsbp_ray.records.data_report import DataReport
from gsbp_ray.records.reports import Report
from gsbp_ray.records.run import DecisionRecord, ExportedModel, Metric
from gsbp_ray.runs.store.model_archive import save_file, save_folder
from gsbp_ray.runs.store.script_files import ScriptFile
from gsbp_ray.spec.job import JobSpec
from gsbp_ray.spec.reading import load_spec
from gsbp_ray.spec.stored import as_document

__all__ = ["Client", "Comparison", "Job", "JobSpec", "Metric", "ServiceError"]

DEFAULT_URL = "http://127.0.0.1:8000"
# How long `wait` bears with a service that is away, as it is in a restart.
PATIENCE_S = 120

Spec = JobSpec | Mapping[str, Any] | str | Path  # the last two name a file
_Answer = TypeVar("_Answer")


class ServiceError(Exception):
    """The service refused, or could not be reached. `status` is None in the second case."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Client:
    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        """Talks to one service. Every method raises `ServiceError` where that refuses.

        Args:
            url: The service's address; by default GSBP_URL, or else port 8000 on this machine.
            token: Its token, if it has one; by default GSBP_TOKEN.
        """
        self.url = (url or os.environ.get("GSBP_URL") or DEFAULT_URL).rstrip("/")
        if not self.url.startswith(("http://", "https://")):
            raise ServiceError(f"expected an address such as {DEFAULT_URL}, not {self.url}")
        token = (token or os.environ.get("GSBP_TOKEN", "")).strip()
        headers = {b"Authorization": f"Bearer {token}".encode()} if token else {}
        direct = dict.fromkeys(["all://127.0.0.1", "all://localhost"])  # never through a proxy
        try:
            self._http = httpx.Client(base_url=self.url, headers=headers, timeout=60, mounts=direct)
        except httpx.InvalidURL as error:
            raise ServiceError(f"{self.url} is not a service's address: {error}") from error

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._http.close()

    def submit(self, spec: Spec, idempotency_key: str | None = None) -> Job:
        """Queue a job.

        Args:
            spec: A mapping, a `JobSpec`, or the path of a YAML or JSON file.
            idempotency_key: A second call with the same key returns the first one's job.
        """
        return Job.model_validate(self._create("/v1/jobs", _document(spec), idempotency_key))

    def job(self, job_id: str) -> Job:
        """The job `job_id`, as it is now."""
        return Job.model_validate(self._json("GET", _job(job_id)))

    def jobs(self, states: Sequence[str] = (), name: str | None = None) -> Iterator[Job]:
        """Newest first, over all pages.

        Args:
            states: Only jobs in one of these states.
            name: Only jobs whose name holds this text.
        """
        query = {"state": list(states), "name": name or ""}
        while True:
            page = JobPage.model_validate(self._json("GET", "/v1/jobs", params=query))
            yield from page.items
            if page.next is None:
                return
            query["cursor"] = page.next

    def wait(self, job_id: str, on_update: Callable[[Job], None] | None = None) -> Job:
        """Returns the job once it has ended.

        Args:
            job_id: The job's id.
            on_update: Is called with the job at each look, about twice a second.
        """
        while True:
            job = self._patiently(lambda: self.job(job_id))
            if on_update:
                on_update(job)
            if not job.is_active:
                return job
            time.sleep(0.5)

    def stop(self, job_id: str, force: bool = False) -> Job:
        """Ask a job to save a checkpoint and end. This does not wait for it.

        Args:
            job_id: The job's id.
            force: End it without that checkpoint, as when it hangs.
        """
        path = f"{_job(job_id)}/stop"
        return Job.model_validate(self._json("POST", path, params={"force": force}))

    def resume(self, job_id: str, workers: int | None = None) -> Job:
        """Queue a stopped or failed job again, from its last checkpoint.

        Args:
            job_id: The job's id.
            workers: How many it is to have from now on; by default, as many as before.
        """
        body = {"workers": workers}
        return Job.model_validate(self._json("POST", f"{_job(job_id)}/resume", json=body))

    def delete(self, job_id: str) -> None:
        """Remove the job `job_id`, which must have ended, with its models and checkpoints."""
        with self._request("DELETE", _job(job_id)):
            pass

    def metrics(self, job_id: str, after_step: int = 0) -> list[Metric]:
        """The records of the job `job_id`, in order, from after the step `after_step`."""
        document = self._json("GET", f"{_job(job_id)}/metrics", params={"after_step": after_step})
        return MetricSeries.model_validate(document).items

    def decisions(self, job_id: str) -> list[DecisionRecord]:
        """Each ratio, period and delay that the job `job_id` has had with `gsbp`, and why."""
        return DecisionList.model_validate(self._json("GET", f"{_job(job_id)}/decisions")).items

    def logs(self, job_id: str) -> str:
        """All that the job `job_id` has printed so far."""
        return self._logs_after(job_id, 0)[0]

    def follow_logs(self, job_id: str, on_text: Callable[[str], None]) -> Job:
        """Follow a job's log, and return the job once it has ended.

        Args:
            job_id: The job's id.
            on_text: Is called with the log so far, and then with each addition.
        """
        position = 0

        def fetch_more(job: Job) -> None:
            nonlocal position
            text, position = self._patiently(lambda: self._logs_after(job_id, position))
            if text:
                on_text(text)

        return self.wait(job_id, fetch_more)

    def models(self, job_id: str) -> list[ExportedModel]:
        """The models that the job `job_id` has exported, each with its own step and score."""
        return ModelList.model_validate(self._json("GET", f"{_job(job_id)}/models")).items

    def export(self, job_id: str, path: str | Path, best: bool = False) -> None:
        """Save a job's model as safetensors.

        Args:
            job_id: The job's id.
            path: The file, which changes only once all of the model has come.
            best: Take the model with the best score, and not the last.
        """
        query = {"which": "best" if best else "last"}
        with self._request("GET", f"{_job(job_id)}/model", params=query) as response:
            save_file(response.iter_bytes(), path)

    def export_folder(self, job_id: str, path: str | Path, best: bool = False) -> None:
        """Save a job's model with what `from_pretrained` needs beside it, such as its tokenizer.

        Args:
            job_id: The job's id.
            path: The folder, which changes only once all of the model has come.
            best: Take the model with the best score, and not the last.
        """
        query = {"which": "best" if best else "last", "format": "zip"}
        with self._request("GET", f"{_job(job_id)}/model", params=query) as response:
            save_folder(response.iter_bytes(), path)

    def files(self, job_id: str) -> list[ScriptFile]:
        """What the script of the job `job_id` has saved in its folder."""
        return FileList.model_validate(self._json("GET", f"{_job(job_id)}/files")).items

    def export_files(self, job_id: str, path: str | Path, only: str | None = None) -> None:
        """Save what a job's script has saved.

        Args:
            job_id: The job's id.
            path: The folder, or with `only` the file. It changes only once all has come.
            only: The `path` of one of its `files`.
        """
        route = f"{_job(job_id)}/files" + (f"/{_segment(only)}" if only else "?format=zip")
        with self._request("GET", route) as response:
            (save_file if only else save_folder)(response.iter_bytes(), path)

    def report(self, run_id: str, report: Report) -> None:
        """Add `report` to the run `run_id` of a script, as `gsbp_ray.log` does under GSBP_URL."""
        path = f"/v1/reports/{_segment(run_id)}"
        with self._request("POST", path, json=report.model_dump(exclude_defaults=True)):
            pass

    def data(self, job_id: str) -> DataReport:
        """What a job reads and leaves out, once it has looked at its data.

        Args:
            job_id: The job's id.
        """
        with self._request("GET", f"{_job(job_id)}/data") as response:
            return DataReport.model_validate_json(response.read())

    def compare(
        self,
        spec: Spec,
        methods: Sequence[str] | None = None,
        ratios: Sequence[float | str] | None = None,
        seeds: Sequence[int] | None = None,
        target: float | None = None,
        also: Sequence[Mapping[str, Any]] = (),
    ) -> Comparison:
        """Queue one job for each method, ratio and seed, and a dense one for each seed.

        Args:
            spec: A mapping, a `JobSpec`, or the path of a YAML or JSON file.
            methods: By default, the spec's.
            ratios: Numbers or "auto"; by default, the spec's.
            seeds: By default, the spec's and the next two.
            target: The score to time, from 0 to 1 or a loss; by default, just short of dense's.
            also: Further entries, each a `method` with its `ratio`, `every`, `delay` and `options`.
        """
        lists = {"methods": methods, "ratios": ratios, "seeds": seeds, "also": also}
        body = {name: list(values) for name, values in lists.items() if values}
        document = body | {"spec": _document(spec), "target": target}
        return Comparison.model_validate(self._create("/v1/comparisons", document, None))

    def comparison(
        self,
        comparison_id: str,
        bandwidth_mbit: float | None = None,
        added_latency_ms: float | None = None,
    ) -> Comparison:
        """A comparison's result so far.

        Args:
            comparison_id: The comparison's id.
            bandwidth_mbit: Project the times and the verdict for a link of this rate.
            added_latency_ms: Project them for a round trip that is so much longer.
        """
        link = {"bandwidth_mbit": bandwidth_mbit, "added_latency_ms": added_latency_ms}
        query = {name: value for name, value in link.items() if value is not None}
        return Comparison.model_validate(
            self._json("GET", _comparison(comparison_id), params=query)
        )

    def comparison_report(self, comparison_id: str) -> str:
        """The comparison `comparison_id` as one HTML page, which needs nothing else."""
        with self._request("GET", f"{_comparison(comparison_id)}/report") as response:
            return response.read().decode()

    def resume_comparison(self, comparison_id: str) -> Comparison:
        """Run whatever is stopped, failed or deleted of the comparison `comparison_id`."""
        return Comparison.model_validate(self._json("POST", f"{_comparison(comparison_id)}/resume"))

    def add_seeds(self, comparison_id: str, count: int = 2) -> Comparison:
        """Run every entry of the comparison `comparison_id` on `count` further seeds."""
        path = f"{_comparison(comparison_id)}/seeds"
        return Comparison.model_validate(self._json("POST", path, json={"count": count}))

    def delete_comparison(self, comparison_id: str, with_jobs: bool = False) -> None:
        """Remove the ended comparison `comparison_id`. Its jobs stay, unless `with_jobs`."""
        with self._request("DELETE", _comparison(comparison_id), params={"with_jobs": with_jobs}):
            pass

    def stop_comparison(self, comparison_id: str, force: bool = False) -> Comparison:
        """Stop all jobs of the comparison `comparison_id`; with `force`, without checkpoints."""
        path = f"{_comparison(comparison_id)}/stop"
        return Comparison.model_validate(self._json("POST", path, params={"force": force}))

    def _create(self, path: str, body: Any, key: str | None) -> Any:
        headers = {b"Idempotency-Key": (key or uuid.uuid4().hex).encode()}
        try:
            return self._json("POST", path, json=body, headers=headers)
        except ServiceError as error:
            if error.status:
                raise
            return self._json("POST", path, json=body, headers=headers)  # the key makes it safe

    def _logs_after(self, job_id: str, position: int) -> tuple[str, int]:
        with self._request("GET", f"{_job(job_id)}/logs", params={"after": position}) as response:
            if "Log-Position" not in response.headers:
                raise ServiceError(f"{self.url} does not answer as the service does")
            return "".join(response.iter_text()), int(response.headers["Log-Position"])

    def _patiently(self, ask: Callable[[], _Answer]) -> _Answer:
        deadline = time.monotonic() + PATIENCE_S
        while True:
            try:
                return ask()
            except ServiceError as error:
                if (error.status or 500) < 500 or time.monotonic() > deadline:
                    raise
            time.sleep(1)

    def _json(self, method: str, path: str, **arguments: Any) -> Any:
        with self._request(method, path, **arguments) as response:
            response.read()
            try:
                return response.json()
            except ValueError as error:
                raise ServiceError(f"{self.url} does not answer as the service does") from error

    @contextmanager
    def _request(self, method: str, path: str, **arguments: Any) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, path, **arguments) as response:
                if not response.is_success:
                    response.read()
                    raise ServiceError(_explain(response), response.status_code)
                yield response
        except httpx.TransportError as error:
            raise ServiceError(f"cannot reach the service at {self.url}: {error}") from error


def _job(job_id: str) -> str:
    return f"/v1/jobs/{_segment(job_id)}"


def _comparison(comparison_id: str) -> str:
    return f"/v1/comparisons/{_segment(comparison_id)}"


def _segment(text: str) -> str:
    """Never empty, and never `..`."""
    return quote(text or " ", safe="").replace(".", "%2E")


def _document(spec: Spec) -> dict[str, Any]:
    if isinstance(spec, str | Path):
        spec = load_spec(Path(spec))
    return as_document(spec) if isinstance(spec, JobSpec) else dict(spec)


def _explain(response: httpx.Response) -> str:
    if response.status_code == 401:
        sent = "authorization" in response.request.headers
        return f"{'that is not the' if sent else 'the service wants its'} token: set GSBP_TOKEN"
    try:
        detail = response.json()["detail"]
    except (ValueError, KeyError, TypeError):
        return f"the service answered {response.status_code} {response.reason_phrase}"
    if isinstance(detail, str):
        return detail
    places = ((".".join(map(str, problem["loc"][1:])), problem["msg"]) for problem in detail)
    return "; ".join(f"{place}: {text}" if place else text for place, text in places)
