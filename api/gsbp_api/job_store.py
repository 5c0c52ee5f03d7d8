"""Accepts, finds and updates jobs."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from sqlalchemy import ColumnElement, Engine, delete, func, select, update
from sqlalchemy.exc import DBAPIError
from sqlalchemy.orm import Session, sessionmaker

from gsbp_api.database import JobRow, searchable
from gsbp_api.paging import read_page
from gsbp_api.schemas import ACTIVE_STATES, Job, JobPage
from gsbp_ray.records.causes import Cause, Reason, strongest_stop
from gsbp_ray.records.run import Heartbeat, Result, Run, Status, now
from gsbp_ray.runs.launch import Launch
from gsbp_ray.runs.lifecycle import Lasting, Observed, Phase, Role, decide
from gsbp_ray.runs.storage import RUN_ID, Storage, new_run_id
from gsbp_ray.runs.store.folder import RunFolder
from gsbp_ray.spec.job import JobSpec
from gsbp_ray.spec.stored import as_document, unchecked

MAX_QUEUE_LENGTH = 1000


_SHORTEST_PART_OF_AN_ID = 6  # as its random end is. A shorter one would match by chance


class ConflictError(Exception):
    """The request does not fit the state that things are in."""


class QueueFullError(Exception):
    pass


class JobStore:
    def __init__(self, engine: Engine, storage: Storage, service_id: str | None) -> None:
        self.storage, self.service_id = storage, service_id
        self.sessions = sessionmaker(engine, expire_on_commit=False)
        # Held wherever a folder and its row must change together.
        self.lock = threading.RLock()
        self._are_reported: dict[str, bool] = {}
        # By a job's id and its stored state: what the database could not take.
        self._unsaved: dict[tuple[str, str], dict[str, Any]] = {}

    @contextmanager
    def adding(self) -> Iterator[Session]:
        """A transaction for `enqueue`. If it fails, the folders that it made go too."""
        made: list[RunFolder] = []
        with self.lock:
            try:
                with self.sessions.begin() as session:
                    session.info["folders"] = made
                    yield session
            except BaseException:
                for folder in made:
                    with suppress(OSError):
                        folder.remove()
                raise

    def enqueue(self, session: Session, run: Run, **values: Any) -> JobRow:
        _require_room(session)
        folder = self.storage.folder(new_run_id())
        row = _new_row(folder.id, run, state="queued", posted=True, **values)
        session.add(row)
        session.flush()  # a repeated id fails here, before it can touch another run's folder
        session.info["folders"].append(folder)
        folder.write_run(run.model_copy(update={"queued_by": self.service_id}))
        return row

    def accept(self, run: Run, idempotency_key: str | None) -> Job:
        with self.adding() as session:
            known = select(JobRow).where(JobRow.idempotency_key == idempotency_key)
            if idempotency_key and (row := session.scalar(known)):
                if unchecked(JobSpec, row.spec, "spec") != run.spec:
                    raise ConflictError("this Idempotency-Key was used for another spec")
            else:
                row = self.enqueue(session, run, idempotency_key=idempotency_key)
        return Job.model_validate(row)

    def adopt(self, folder: RunFolder) -> bool:
        """Index a run that was found in the storage. False while it has no `run.json`."""
        with self.lock, self.sessions.begin() as session:
            if session.scalar(select(JobRow.id).where(JobRow.id == folder.id)):
                return True
            if run := folder.read_run():
                # One of our own is missing here only if the database was lost.
                posted = run.queued_by is not None and run.queued_by == self.service_id
                state = "queued" if posted and Launch(folder, run).is_untouched() else "starting"
                values = {"state": state, "posted": posted} | _ending_of(Launch(folder, run))
                session.add(_new_row(folder.id, run, **values))
            return run is not None

    def complete_summaries(self) -> None:
        """Adds `other_bytes` from its folder to each summary that an early release indexed."""
        sent, other = (JobRow.summary[name].as_string() for name in ("bytes_sent", "other_bytes"))
        with self.sessions() as session:
            rows = session.scalars(select(JobRow).where(sent.is_not(None), other.is_(None))).all()
        for row in rows:
            with suppress(ValueError):  # a damaged folder leaves the count unknown
                if status := self.storage.folder(row.id).read_status():
                    summary = row.summary | {"other_bytes": status.summary.other_bytes}
                    self.change(row.id, row.state, summary=summary)

    def get(self, job_id: str) -> Job | None:
        if not RUN_ID.fullmatch(job_id):
            return None
        with self.sessions() as session:
            row = session.scalar(select(JobRow).where(JobRow.id == job_id))
        return self._as_job(row) if row else None

    def page(
        self, limit: int, cursor: int | None, states: Sequence[str], name: str | None
    ) -> JobPage:
        """Newest first."""
        where: list[ColumnElement[bool]] = [JobRow.state.in_(states)] if states else []
        if text := searchable(name or ""):
            matches = JobRow.searchable.contains(text, autoescape=True)
            script = JobRow.spec["script"]["path"].as_string()
            matches |= script.icontains((name or "").strip().replace("\0", ""), autoescape=True)
            if len(text) >= _SHORTEST_PART_OF_AN_ID:
                matches |= JobRow.id.contains(text, autoescape=True)
            where.append(matches)
        with self.sessions() as session:
            rows, following = read_page(session, JobRow, limit, cursor, *where)
        return JobPage(items=list(map(self._as_job, rows)), next=following)

    def _as_job(self, row: JobRow) -> Job:
        """`row` has left its session."""
        for name, value in self._unsaved.get((row.id, row.state), {}).items():
            setattr(row, name, value)
        return Job.model_validate(row)

    def ids(self) -> set[str]:
        with self.sessions() as session:
            return set(session.scalars(select(JobRow.id)))

    def in_states(self, *states: str) -> Sequence[JobRow]:
        """In the order of the queue."""
        query = select(JobRow).where(JobRow.state.in_(states))
        with self.sessions() as session:
            return session.scalars(query.order_by(JobRow.queued_at, JobRow.number)).all()

    def counts(self) -> dict[str, int]:
        """The number of jobs in each state that has any."""
        with self.sessions() as session:
            rows = session.execute(select(JobRow.state, func.count()).group_by(JobRow.state))
            return dict(rows.tuples().all())

    def change(self, job_id: str, if_state: str, **values: Any) -> bool:
        """Returns False, and changes nothing, if the job has left that state meanwhile."""
        matching = update(JobRow).where(JobRow.id == job_id, JobRow.state == if_state)
        with self.sessions.begin() as session:
            return session.connection().execute(matching.values(values)).rowcount == 1

    def report(self, job_id: str, if_state: str, values: dict[str, Any]) -> None:
        """As `change`. Where that fails, as on a full disk, answers show the values even so."""
        try:
            self.change(job_id, if_state, **values)
        except DBAPIError:
            self._unsaved[job_id, if_state] = values
            raise
        self._unsaved.pop((job_id, if_state), None)

    def end_queued(self, job_id: str, result: Result) -> None:
        with self.lock:
            if self.change(job_id, "queued", **result.model_dump()):
                with suppress(OSError, ValueError):  # the index alone has the result then
                    Launch.latest(self.storage.folder(job_id)).write_result(result)

    def note_stop(self, job_id: str, cause: Cause) -> JobRow:
        """A stronger one stays as it is."""
        with self.lock, self.sessions.begin() as session:
            row = session.scalars(select(JobRow).where(JobRow.id == job_id)).one()
            row.stop = strongest_stop(row.stop, cause)
            return row

    def stop(self, job_id: str, force: bool = False) -> None:
        with self.lock:
            job = self._current(job_id)
            if job.state in ("succeeded", "failed"):
                raise ConflictError(f"the job has already {job.state}")
            self.require_own(job_id, "end it where it runs")
            row = self.note_stop(job_id, Cause.FORCED if force else Cause.REQUESTED)
            if row.state == "queued":  # the monitor takes it from here for one that has started
                self.end_queued(job_id, decide(as_queued(row)).as_result())

    def is_reported(self, job_id: str) -> bool:
        """Whether it is a script that runs outside any job."""
        if job_id not in self._are_reported:
            with suppress(OSError, ValueError):
                self._are_reported[job_id] = self.storage.folder(job_id).require_run().is_reported
        return self._are_reported.get(job_id, False)

    def require_own(self, job_id: str, advice: str) -> None:
        if self._current(job_id).spec.script and self.is_reported(job_id):
            raise ConflictError(f"this script only reports to the service: {advice}")

    def resume(self, job_id: str, spec: JobSpec, data_roots: list[str] | None) -> None:
        """To the back of the queue. It continues from its last checkpoint."""
        with self.lock:
            job = self._current(job_id)
            if job.state not in ("stopped", "failed"):
                raise ConflictError(f"only a stopped or failed job can resume; this is {job.state}")
            with self.sessions() as session:
                _require_room(session)
            try:
                launch = Launch.latest(self.storage.folder(job_id))
            except ValueError as error:
                raise ConflictError(str(error)) from error
            launch.next(spec=spec, data_roots=data_roots, losses=0, queued_by=self.service_id)
            values = {"state": "queued", "spec": as_document(spec), "posted": True}
            cleared = dict.fromkeys(("cause", "reason", "notice", "stop", "finished_at"))
            self.change(job_id, job.state, queued_at=now(), **values, **cleared)

    def delete(self, job_id: str) -> None:
        with self.lock:
            if (job := self._current(job_id)).stopping:
                raise ConflictError("the job is still stopping: wait, or stop it with force")
            if job.state in ACTIVE_STATES:
                raise ConflictError(f"the job is {job.state}: stop it first")
            self.storage.folder(job_id).remove()
            with self.sessions.begin() as session:
                session.execute(delete(JobRow).where(JobRow.id == job_id))

    def _current(self, job_id: str) -> Job:
        """As the database has it too."""
        for state in ACTIVE_STATES:
            if values := self._unsaved.get((job_id, state)):
                self.report(job_id, state, values)
        if job := self.get(job_id):
            return job
        raise ConflictError("the job has just been deleted")


def as_queued(row: JobRow, **observed: Any) -> Observed:
    stop = Lasting(row.stop) if row.stop else None
    return Observed(row.cluster, Role.LAUNCHER, Phase.WAITING, stop=stop, **observed)


def reason_columns(reason: Reason | None) -> dict[str, Any]:
    return dict(zip(("cause", "reason"), reason or (None, None), strict=True))


def _ending_of(launch: Launch) -> dict[str, Any]:
    """The columns of a run that is over. The monitor looks after any other, and after damage."""
    with suppress(ValueError):
        if (result := launch.read_result()) and result.cause is not Cause.SHUTDOWN:
            status = launch.folder.read_status()
            is_own = status and status.launch == launch.run.launch
            notices = launch.read_heartbeat(), status if is_own else None
            return progress_columns(status, notices, is_over=True) | result.model_dump()
    return {}


def progress_columns(
    status: Status | None, notices: Iterable[Heartbeat | Status | None], is_over: bool
) -> dict[str, Any]:
    """The columns that follow the run's folder."""
    text = "; ".join(source.notice for source in notices if source and source.notice)
    values: dict[str, Any] = {"notice": text} if text else {}
    if status:
        values |= status.model_dump(include={"progress", "summary"}, round_trip=True)
        if is_over and status.progress.step != status.progress.total_steps:
            values["progress"]["eta_s"] = None
    return values


def _require_room(session: Session) -> None:
    queued = session.scalar(select(func.count()).where(JobRow.state == "queued")) or 0
    if queued >= MAX_QUEUE_LENGTH:
        raise QueueFullError(f"the queue holds at most {MAX_QUEUE_LENGTH:,} jobs")


def _new_row(run_id: str, run: Run, **values: Any) -> JobRow:
    return JobRow(
        id=run_id,
        name=run.spec.name,
        searchable=searchable(run.spec.name),
        spec=as_document(run.spec),
        created_at=run.created_at,
        queued_at=run.created_at,
        **{"progress": {}, "summary": {}} | values,
    )
