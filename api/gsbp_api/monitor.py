"""Keeps the index true to the runs' folders, and does what `lifecycle.decide` says of each job."""

import logging
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from sqlalchemy.exc import DBAPIError

from gsbp_api.database import JobRow, cause_of
from gsbp_api.dispatcher import Dispatcher
from gsbp_api.job_store import JobStore, progress_columns, reason_columns
from gsbp_api.launch_watch import LaunchWatch, restart_notice
from gsbp_api.ray_jobs import RayJobs
from gsbp_api.service_lock import ServiceLock
from gsbp_ray.errors import SetupError
from gsbp_ray.records.causes import Cause
from gsbp_ray.runs.lifecycle import Action, decide

logger = logging.getLogger(__name__)

REFRESHES_AT_ONCE = 8


class Monitor:
    def __init__(self, store: JobStore, ray: RayJobs, lock: ServiceLock) -> None:
        self._lock = lock
        self._store, self._storage, self._ray = store, store.storage, ray
        self._dispatcher = Dispatcher(store, ray)
        self._seen = store.ids()
        self._discover_at = 0.0
        self._watches: dict[str, LaunchWatch] = {}
        self.trouble: str | None = None

    def complete_index(self) -> None:
        """Before the service answers, so that it lacks no job and no figure that a folder has."""
        if not _trouble_in(self._lock.hold):
            # The first tick meets any trouble again, and reports it.
            _trouble_in(self._store.complete_summaries if self._seen else self._discover)

    def tick(self) -> None:
        # Without the lock, another service may be running the queue.
        if not (trouble := _trouble_in(self._lock.hold)):
            for part in (self._discover, self._refresh_all, self._dispatcher.tick):
                trouble = _trouble_in(part) or trouble
        if trouble and trouble != self.trouble:
            logger.error("Trying again, since %s", trouble)
        self.trouble = trouble

    def _discover(self) -> None:
        if (began := time.monotonic()) < self._discover_at:
            return
        run_ids = self._storage.run_ids()
        # Listing a large storage takes a while, and may take a fiftieth of the time.
        least_s = max(2, self._storage.poll_interval_s)
        self._discover_at = began + max(least_s, 50 * (time.monotonic() - began))
        for run_id in run_ids:
            try:
                if run_id not in self._seen and self._store.adopt(self._storage.folder(run_id)):
                    self._seen.add(run_id)
            except ValueError as error:
                logger.warning("Leaving out the run %s: %s", run_id, error)
                self._seen.add(run_id)

    def _refresh_all(self) -> None:
        rows = self._store.in_states("starting", "running")
        self._watches = {row.id: self._watches.get(row.id) or self._watch(row) for row in rows}
        watches = list(self._watches.values())
        # Side by side: one run's folder must not hold up the others, nor a forced stop.
        with ThreadPoolExecutor(REFRESHES_AT_ONCE) as pool:
            refreshes = [
                pool.submit(self._refresh, *job) for job in zip(rows, watches, strict=True)
            ]
        for refresh, watch in zip(refreshes, watches, strict=True):
            refresh.result()
            if isinstance(watch.failure, OSError):
                raise watch.failure

    def _watch(self, row: JobRow) -> LaunchWatch:
        ray = self._ray if row.posted else None
        return LaunchWatch(self._storage.folder(row.id), row.cluster, ray)

    def _refresh(self, row: JobRow, watch: LaunchWatch) -> None:
        seen = watch.observe(row.stop)
        decision = decide(seen)
        is_over = decision.action in (Action.END, Action.RESTART)
        values = progress_columns(watch.status, (watch.heartbeat, watch.status), is_over)
        if watch.lack_of_space:
            values["notice"] = "; ".join(filter(None, [values.get("notice"), watch.lack_of_space]))
        if decision.action is Action.END:
            values |= watch.end(decision).model_dump()
        elif decision.action is Action.RESTART:
            # A stop that is asked for just now stays in the row, and ends the job in the queue.
            watch.restart(decision, queued_by=self._store.service_id)
            values |= {"state": "queued", **reason_columns(None)}
            values["notice"] = restart_notice(decision) or values.get("notice", row.notice)
        else:
            if seen.stop:
                watch.ask_to_stop(stop := seen.stop.value)
                if stop is not Cause.SHUTDOWN and stop is not row.stop:
                    self._store.note_stop(row.id, stop)
            values |= {"state": decision.state, **reason_columns(decision.reason)}
        if any(getattr(row, name) != value for name, value in values.items()):
            self._store.report(row.id, row.state, values)
        if is_over:
            del self._watches[row.id]


def _trouble_in(action: Callable[[], None]) -> str | None:
    try:
        action()
    except OSError as error:
        return f"the storage failed: {error}"
    except DBAPIError as error:
        return f"the database failed: {cause_of(error)}"
    except SetupError as error:
        return str(error)
    return None
