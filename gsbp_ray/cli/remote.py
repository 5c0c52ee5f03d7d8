"""What the service's commands do. Those that can end badly return their exit code."""

import json
import sys
from collections.abc import Sequence
from functools import partial
from itertools import islice
from pathlib import Path

from pydantic import BaseModel

from gsbp_api.client import Client, Comparison, Job, ServiceError
from gsbp_ray.cli.display import JobBars, console, invitation, spell_progress
from gsbp_ray.cli.export import export_model, note_age, require_script_files
from gsbp_ray.cli.tables import comparison_table, job_table, shown_state, summary_table
from gsbp_ray.errors import SetupError
from gsbp_ray.spec.reading import load_spec


class Remote:
    def __init__(self, client: Client, as_json: bool) -> None:
        self._client, self._as_json = client, as_json

    def submit(self, spec: Path, wait: bool) -> int:
        job = self._client.submit(load_spec(spec))
        if job.join_code and (wait or not self._as_json):
            print(invitation(job.spec, job.join_code), file=sys.stderr)
        if wait:
            print(f"Job {job.id}. Ctrl-C leaves it running.", file=sys.stderr)
            return self._finish(job, "succeeded")
        self._say(job, job.id)
        return 0

    def list_jobs(self, states: Sequence[str], name: str | None, limit: int) -> None:
        jobs = list(islice(self._client.jobs(states, name), limit))
        if self._as_json:
            print(json.dumps([job.model_dump(mode="json") for job in jobs], indent=2))
        else:
            console.print(job_table(jobs) if jobs else "No jobs.")

    def show(self, some_id: str, wait: bool, mbit: float | None, latency_ms: float | None) -> int:
        if not self._is_a_job(some_id):
            return self._show_comparison(self._client.comparison(some_id, mbit, latency_ms), wait)
        if mbit or latency_ms:
            flag = "--bandwidth-mbit" if mbit else "--added-latency-ms"
            raise SetupError(f"{flag} projects a comparison, and this is a job")
        job = self._client.job(some_id)
        if wait:
            return self._finish(job, "succeeded")
        self._show_job(job)
        return 0

    def logs(self, job_id: str, follow: bool) -> None:
        def show(text: str) -> None:
            print(json.dumps({"log": text}) + "\n" if self._as_json else text, end="", flush=True)

        if follow:
            self._client.follow_logs(job_id, show)
        else:
            show(self._client.logs(job_id))

    def stop(self, job_id: str, force: bool, wait: bool) -> int:
        if not self._is_a_job(job_id):
            self._show_comparison(self._client.stop_comparison(job_id, force), wait)
            return 0
        job = self._client.stop(job_id, force)
        if wait:
            return self._finish(job, "stopped", "succeeded")
        stopping = "is stopping" if force else "is stopping; --force does not wait for a checkpoint"
        self._say(job, f"{job.id} {stopping if job.is_active else 'has stopped'}.")
        return 0

    def resume(self, job_id: str, workers: int | None, wait: bool) -> int:
        if not self._is_a_job(job_id):
            if workers:
                raise SetupError("--workers is for a job, since a comparison's runs must be alike")
            return self._show_comparison(self._client.resume_comparison(job_id), wait)
        job = self._client.resume(job_id, workers)
        if wait:
            return self._finish(job, "succeeded")
        self._say(job, f"{job.id} is {job.state}.")
        return 0

    def compare(
        self,
        spec: Path,
        methods: Sequence[str] | None,
        ratios: Sequence[str] | None,
        seeds: Sequence[int] | None,
        target: float | None,
        wait: bool,
    ) -> int:
        comparison = self._client.compare(load_spec(spec), methods, ratios, seeds, target)
        if wait:
            print(f"Comparison {comparison.id}. Ctrl-C leaves it running.", file=sys.stderr)
            return self._show_comparison(comparison, wait)
        self._say(comparison, comparison.id)
        return 0

    def add_seeds(self, comparison_id: str, count: int, wait: bool) -> int:
        return self._show_comparison(self._client.add_seeds(comparison_id, count), wait)

    def delete(self, some_id: str, with_jobs: bool, force: bool) -> None:
        if self._is_a_job(some_id):
            comparison_id = self._client.job(some_id).comparison_id
            if comparison_id and not force:
                raise SetupError(
                    f"the comparison {comparison_id} would have no verdict without this run; "
                    "pass --force to delete it all the same"
                )
            self._client.delete(some_id)
        else:
            self._client.delete_comparison(some_id, with_jobs)
        print(json.dumps({"deleted": some_id}) if self._as_json else f"{some_id} is deleted.")

    def export(self, some_id: str, output: Path | None, best: bool, merge: bool) -> Path:
        client = self._client
        if not self._is_a_job(some_id):
            path = output or Path(f"{some_id}.html")
            path.write_text(client.comparison_report(some_id), "utf-8")
            return path
        job = client.job(some_id)
        if job.spec.script:
            require_script_files(client.files(job.id), best)
            save = partial(client.export_files, job.id)
            return export_model(job.id, job.spec, output, merge, save, save)
        savers = (
            partial(each, job.id, best=best) for each in (client.export, client.export_folder)
        )
        path = export_model(job.id, job.spec, output, merge, *savers)
        note_age(client.models(job.id), "best" if best else "last", job.progress.step, job.spec)
        return path

    def _is_a_job(self, some_id: str) -> bool:
        """False for a comparison's id."""
        for find, is_a_job in ((self._client.job, True), (self._client.comparison, False)):
            try:
                find(some_id)
                return is_a_job
            except ServiceError as error:
                if error.status != 404:
                    raise
        raise SetupError("there is no such job or comparison")

    def _say(self, document: BaseModel, text: str) -> None:
        print(document.model_dump_json(indent=2) if self._as_json else text)

    def _finish(self, job: Job, *good_states: str) -> int:
        [job] = follow(self._client, [job])
        self._show_job(job)
        return int(job.state not in good_states)

    def _show_job(self, job: Job) -> None:
        steps = job.progress
        at = f", at {spell_progress(steps)}" if steps.step or steps.total_steps else ""
        invites = invitation(job.spec, job.join_code) if job.join_code and job.is_active else None
        lines = f"{job.id} {job.name}: {shown_state(job)}{at}", job.reason, job.notice, invites
        self._say(job, "\n".join(filter(None, lines)))
        if steps.step and not self._as_json:
            console.print(summary_table({job.name: job.summary}))

    def _show_comparison(self, comparison: Comparison, wait: bool) -> int:
        if wait:
            ids = [job_id for entry in comparison.entries for job_id in entry.job_ids]
            jobs = map(self._client.job, ids)
            follow(self._client, sorted(jobs, key=lambda job: job.created_at))
            link = comparison.projected_for_mbit, comparison.projected_for_latency_ms
            comparison = self._client.comparison(comparison.id, *link)
        if not self._as_json:
            console.print(comparison_table(comparison))
        self._say(comparison, comparison.verdict)
        return int(wait and sum(entry.succeeded for entry in comparison.entries) < comparison.runs)


def follow(client: Client, jobs: Sequence[Job]) -> list[Job]:
    """Shows live bars until all have ended, which they do in this order."""
    with JobBars({job.id: job.name for job in jobs}) as bars:

        def show(job: Job) -> None:
            bars.show(job.id, job.state, job.reason, job.progress, job.summary)

        for job in jobs:
            show(job)
        return [client.wait(job.id, show) for job in jobs]
