"""Observes what each queued job waits for, and hands to Ray those that may start."""

import dataclasses
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress

from gsbp_api.comparisons import store as comparisons
from gsbp_api.comparisons.missing import mistake_in
from gsbp_api.database import JobRow
from gsbp_api.job_store import ConflictError, JobStore, as_queued, reason_columns
from gsbp_api.ray_jobs import Nodes, RayJobs, RayUnavailableError
from gsbp_ray.records.causes import Cause, Reason
from gsbp_ray.runs.duration import Duration
from gsbp_ray.runs.launch import Launch
from gsbp_ray.runs.lifecycle import Action, Observed, decide
from gsbp_ray.spec.job import ClusterSpec, JobSpec, total_of
from gsbp_ray.spec.stored import refusal, unchecked

# How long a head that has just come up is given to gather its nodes.
GATHERING_S = 30


class Dispatcher:
    def __init__(self, store: JobStore, ray: RayJobs) -> None:
        self._store, self._ray = store, ray
        self._reached_at: float | None = None
        self._largest: Nodes = []
        self._durations: dict[tuple[str, str], Duration] = defaultdict(Duration)
        self._runnable: set[str] = set()

    def tick(self) -> None:
        self._stop_mistaken_comparisons()
        queued = [row for row in self._store.in_states("queued") if self._admit(row)]
        self._runnable = {row.id for row in queued}
        for key in self._durations.keys() - {(r.id, k) for r in queued for k in ("nodes", "run")}:
            del self._durations[key]
        try:
            nodes = self._ray.nodes()
            self._reached_at = self._reached_at or time.monotonic()
            self._largest = max(self._largest, nodes, key=lambda n: sum(total_of(n).values()))
            self._start_what_fits(queued, nodes)
        except RayUnavailableError as error:
            self._reached_at = None
            for row in queued:
                self._act(row, as_queued(row, waiting=Reason(Cause.NO_RAY, str(error))))

    def _stop_mistaken_comparisons(self) -> None:
        """Their other runs would be of no more use than their first."""
        queued = (row for row in self._store.in_states("queued") if row.spec.get("script"))
        for comparison_id in {row.comparison_id for row in queued if row.comparison_id}:
            if (found := comparisons.find(self._store, comparison_id)) and mistake_in(found.jobs):
                for job in (job for job in found.jobs if job.state == "queued"):
                    with suppress(ConflictError):
                        self._store.stop(job.id)

    def _admit(self, row: JobRow) -> bool:
        """Ends a job that another release queued, and that this one cannot run."""
        if row.id in self._runnable or not (why := refusal(unchecked(JobSpec, row.spec, "spec"))):
            return True
        self._act(row, as_queued(row, ending=Reason(Cause.JOB_ERROR, why)))
        return False

    def _start_what_fits(self, queued: Sequence[JobRow], nodes: Nodes) -> None:
        started = self._store.in_states("starting", "running") if queued else []
        started, blocked = list(filter(self._takes_room, started)), False
        for row in queued:
            cluster, waiting = row.cluster, None
            if not cluster.scale_up_wait_s and (shortfall := cluster.shortfall(nodes)):
                self._act(row, self._with_shortfall(row, shortfall))
                continue
            self._durations.pop((row.id, "nodes"), None)
            if row.comparison_id and row.comparison_id in {r.comparison_id for r in started}:
                turn = "waiting for its turn: a comparison times one run at a time"
                waiting = Reason(Cause.QUEUE, turn)
            elif blocked:
                waiting = Reason(Cause.QUEUE, "waiting behind earlier jobs in the queue")
            elif busy := _why_no_room(cluster, started, nodes):
                waiting, blocked = Reason(Cause.NO_ROOM, f"waiting for room: {busy}"), True
            if self._act(row, as_queued(row, waiting=waiting)):
                started.append(row)

    def _takes_room(self, row: JobRow) -> bool:
        return row.posted or (row.state == "running" and not self._store.is_reported(row.id))

    def _with_shortfall(self, row: JobRow, shortfall: str) -> Observed:
        assert self._reached_at is not None
        is_new = time.monotonic() < self._reached_at + GATHERING_S
        return as_queued(
            row,
            shortfall=self._durations[row.id, "nodes"].of(shortfall),
            had_enough_nodes=row.cluster.shortfall(self._largest) is None,
            nodes_are_joining=is_new and not self._ray.is_embedded,
        )

    def _act(self, row: JobRow, seen: Observed) -> bool:
        """Returns whether the job was started."""
        if decide(seen).action is Action.START:
            try:
                launch = Launch.latest(self._store.storage.folder(row.id))
            except ValueError as error:
                trouble = self._durations[row.id, "run"].of(Reason(Cause.DAMAGED, str(error)))
                seen = dataclasses.replace(seen, storage_trouble=trouble)
            else:
                self._start(row, launch)
                return True
        decision = decide(seen)
        if decision.action is Action.END:
            self._store.end_queued(row.id, decision.as_result())
        elif row.reason != (values := reason_columns(decision.reason))["reason"]:
            self._store.change(row.id, "queued", **values)
        return False

    def _start(self, row: JobRow, launch: Launch) -> None:
        # Ray first: after a crash in between, the launch is sent again, which Ray ignores.
        self._ray.submit(self._store.storage, launch)
        with self._store.lock:
            job = self._store.get(row.id)
            if job and job.state == "queued" and launch.folder.read_run() == launch.run:
                self._store.change(row.id, "queued", state="starting", **reason_columns(None))
                return
        self._ray.stop(launch.ray_job_id)  # it was stopped meanwhile, and maybe resumed


def _why_no_room(cluster: ClusterSpec, started: Sequence[JobRow], nodes: Nodes) -> str | None:
    # The driver of such a job asks the autoscaler for nodes. One at a time does, to keep the order.
    if cluster.scale_up_wait_s and not any(row.state != "running" for row in started):
        return None
    running = [row.cluster for row in started if not row.cluster.shortfall(nodes)]
    used = total_of([other.resources_in_use(nodes) for other in running])
    free = {name: max(total - used[name], 0) for name, total in total_of(nodes).items()}
    return cluster.crowding(nodes, free, "running jobs")
