"""Keeps the index true to the runs' folders, and queues again the jobs that Ray has lost."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from sqlalchemy.exc import DBAPIError

from gsbp_api.database import JobRow, cause_of
from gsbp_api.dispatcher import Dispatcher
from gsbp_api.job_store import JobStore
from gsbp_api.ray_jobs import Lost, RayJobs, RayUnavailableError
from gsbp_api.service_lock import ServiceLock
from gsbp_ray.errors import SetupError
from gsbp_ray.runs.folder import RunFolder
from gsbp_ray.spec.records import FOR_SHUTDOWN, Heartbeat, Result, Run, Status

logger = logging.getLogger(__name__)

# A driver that has been silent for this long is taken for dead.
SILENCE_LIMIT_S = 180


class Monitor:
    def __init__(self, store: JobStore, ray: RayJobs, lock: ServiceLock) -> None:
        self._lock = lock
        self._store, self._storage, self._ray = store, store.storage, ray
        self._dispatcher = Dispatcher(store, ray)
        self._seen = store.ids()
        self._discover_at = 0.0
        # Timed by this machine's clock, since the driver's may be off.
        self._last_heard: dict[str, tuple[Heartbeat, float]] = {}
        self.trouble: str | None = None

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
        self._discover_at = began + max(2, 50 * (time.monotonic() - began))
        for run_id in run_ids:
            try:
                if run_id not in self._seen and self._store.adopt(self._storage.folder(run_id)):
                    self._seen.add(run_id)
            except ValueError as error:
                logger.warning("Leaving out the run %s: %s", run_id, error)
                self._seen.add(run_id)

    def _refresh_all(self) -> None:
        failure = None
        for row in self._store.in_states("starting", "running"):
            folder = self._storage.folder(row.id)
            try:
                self._refresh(row, folder)
            except ValueError as error:
                self._update(row, Result(state="failed", reason=str(error)).model_dump())
            except OSError as error:
                failure = error  # after the others: one run's folder must not hold them up
        if failure:
            raise failure

    def _refresh(self, row: JobRow, folder: RunFolder) -> None:
        run, heartbeat = folder.require_run(), self._read_heartbeat(folder)
        values: dict[str, Any] = {"reason": heartbeat and heartbeat.waiting_for}
        ending: Result | Lost | None = None
        try:
            ending = self._ray.ending(folder, run) if row.posted else folder.read_result()
            ending = ending or self._judge_silence(row, folder, heartbeat)
        except RayUnavailableError as error:
            values["reason"] = str(error)
        if not (row.posted or heartbeat):
            values["reason"] = "found in the storage, and no driver has taken it up"

        # After the ending, so that a finished job has its last figures.
        status = _read_status(folder)
        if status and status.launch == run.launch:
            if ending and status.progress.step != status.progress.total_steps:
                status.progress.eta_s = None
            values |= status.model_dump(include={"progress", "summary"})
            notices = filter(None, [heartbeat and heartbeat.notice, status.notice])
            values |= {"state": "running", "notice": "; ".join(map(str, notices)) or row.notice}
        if ending:
            self._last_heard.pop(row.id, None)
            self._end(row, folder, run, ending, values)
        else:
            self._update(row, values)

    def _read_heartbeat(self, folder: RunFolder) -> Heartbeat | None:
        try:
            return folder.read_heartbeat()
        except ValueError:  # no news, so the silence is timed from the last one
            return self._last_heard.get(folder.id, (Heartbeat(),))[0]

    def _judge_silence(
        self, row: JobRow, folder: RunFolder, heartbeat: Heartbeat | None
    ) -> Result | Lost | None:
        if heartbeat is None:
            reason = None if row.posted else folder.stop_reason()
            return Result(state="stopped", reason=reason) if reason else None
        if self._last_heard.get(row.id, (None,))[0] != heartbeat:
            self._last_heard[row.id] = heartbeat, time.monotonic()
        if time.monotonic() - self._last_heard[row.id][1] > SILENCE_LIMIT_S:
            return Lost(f"the job's driver gave no sign of life for {SILENCE_LIMIT_S} s")
        return None

    def _end(
        self,
        row: JobRow,
        folder: RunFolder,
        run: Run,
        ending: Result | Lost,
        values: dict[str, Any],
    ) -> None:
        figures = {name: values[name] for name in ("progress", "summary") if name in values}
        with self._store.lock:  # or a stop that is asked for just now would be forgotten
            asked = folder.stop_reason()
            interrupted = isinstance(ending, Lost) or ending.reason == FOR_SHUTDOWN
            if interrupted and asked == FOR_SHUTDOWN:
                return self._store.relaunch(row.id, row.state, run, **figures)
            if interrupted and asked:
                ending = Result(state="stopped", reason=asked)
            if isinstance(ending, Lost):
                if row.posted and run.losses < run.spec.cluster.max_failures:
                    run.losses += 1
                    notice = f"{ending.cause}, so the job was queued again"
                    with suppress(OSError):
                        folder.add_log(f"Note: {notice}.\n")
                    return self._store.relaunch(row.id, row.state, run, notice=notice, **figures)
                ending = Result(state="failed", reason=ending.cause)
            with suppress(OSError):  # on a full disk, the index alone has the cause
                if folder.read_result() != ending:
                    folder.write_result(ending)
            return self._update(row, values | ending.model_dump())

    def _update(self, row: JobRow, values: dict[str, Any]) -> None:
        if any(getattr(row, name) != value for name, value in values.items()):
            self._store.change(row.id, row.state, **values)


def _read_status(folder: RunFolder) -> Status | None:
    """A file that is replaced during a read can come cut short, which says nothing of the job."""
    try:
        return folder.read_status()
    except ValueError:
        return None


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
