"""Observes a run's launches, in its folder and through Ray, and carries out what is decided."""

import errno
import math
import time
from contextlib import suppress

from gsbp_api.ray_jobs import RayJobs, RayUnavailableError
from gsbp_ray.records.causes import Cause, Reason, strongest_stop
from gsbp_ray.records.run import Heartbeat, Result, Status
from gsbp_ray.runs.duration import Duration
from gsbp_ray.runs.launch import Launch
from gsbp_ray.runs.lifecycle import Decision, Observed, Phase, Role
from gsbp_ray.runs.store.folder import RunFolder
from gsbp_ray.spec.job import ClusterSpec

_OVERDUE_S = 10  # two heartbeats


class LaunchWatch:
    """For the service and for `gsbp train`. Without `ray`, it is a bystander."""

    def __init__(
        self,
        folder: RunFolder,
        cluster: ClusterSpec,
        ray: RayJobs | None,
        launch: Launch | None = None,
    ) -> None:
        self._folder, self._cluster, self._ray, self.launch = folder, cluster, ray, launch
        # The last that could be read of each.
        self.status: Status | None = None
        self.heartbeat: Heartbeat | None = None
        self._result: Result | None = None
        self._stop_in_folder: Cause | None = None
        self.failure: OSError | ValueError | None = None
        self._read_at = -math.inf
        self._full_during: Heartbeat | None = None
        self._silence, self._stopping, self._trouble = Duration(), Duration(), Duration()

    def observe(self, asked: Cause | None) -> Observed:
        """`asked` is the stop that the user has asked this process for."""
        interval_s = self._folder.files.poll_interval_s / (5 if asked else 1)
        if time.monotonic() - self._read_at >= interval_s:
            self._read_folder()
        if self.launch is None and isinstance(self.failure, OSError):
            raise self.failure  # not even the Ray job is known
        ending, waiting = self._ask_ray()
        beat, result = self.heartbeat, self._result
        if beat and beat.waiting_for:
            waiting = waiting or Reason(beat.cause or Cause.NO_ROOM, beat.waiting_for)
        if not (self._ray or beat):
            waiting = Reason(Cause.NO_DRIVER, "found in the storage, and no driver has taken it up")
        # A heartbeat that the storage keeps from us is no silence.
        silence = self._silence.of(None if self.failure else beat, kind=beat)
        overdue_s = math.inf if interval_s else _OVERDUE_S  # an object store does not fill up
        if silence and silence.seconds >= overdue_s and self._finds_no_space():
            silence = self._silence.of(None)
        stop = strongest_stop(asked, self._stop_in_folder, beat.stop if beat else None)
        return Observed(
            self._cluster,
            Role.LAUNCHER if self._ray else Role.BYSTANDER,
            Phase.TRAINING if self.status else Phase.STARTING,
            faults=max(self.launch.run.losses if self.launch else 0, beat.faults if beat else 0),
            stop=self._stopping.of(stop, kind=stop is Cause.FORCED),
            result=result or (ending if isinstance(ending, Result) else None),
            ending=ending if isinstance(ending, Reason) else None,
            silent_s=silence.seconds if silence else 0,
            storage_trouble=self._trouble.of(_as_reason(self.failure)),
            waiting=waiting,
        )

    def ask_to_stop(self, cause: Cause) -> None:
        """Safe to repeat. While the storage fails, it has no effect."""
        if strongest_stop(cause, self._stop_in_folder) is not self._stop_in_folder:
            with suppress(OSError):
                self._folder.request_stop(cause)
                self._stop_in_folder = cause

    def restart(self, decision: Decision, **changes: object) -> Launch:
        """Returns the next launch, which has yet to be started."""
        assert self.launch
        # First: from here on, whatever is left of the old launch writes nothing.
        following = self.launch.next(losses=decision.faults, **changes)
        self._end_ray_job()
        if notice := restart_notice(decision):
            with suppress(OSError):
                self._folder.add_log(f"Note: {notice}.\n")
        return following

    def end(self, decision: Decision) -> Result:
        if self._result and self._result.cause is decision.as_result().cause:
            return self._result
        result = decision.as_result()
        if self.launch:
            with suppress(OSError):  # on a full disk, the caller alone has the result
                self.launch.write_result(result)
            self._end_ray_job()
        return result

    def _finds_no_space(self) -> bool:
        """A job cannot say that the disk is full, since that takes a write."""
        try:
            self._folder.files.write(".probe", bytes(4096))
            self._folder.files.remove(".probe")
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                self._full_during = self.heartbeat
                return True
        return False

    @property
    def lack_of_space(self) -> str | None:
        """A notice, if there has been one."""
        if not self._full_during:
            return None
        if self._full_during != self.heartbeat:
            return "the storage was full for a while"
        return "the storage is full, so the job can save no checkpoint, model or metric"

    def _end_ray_job(self) -> None:
        if self._ray and self.launch:
            with suppress(RayUnavailableError):  # a driver that lives sees the folder, and leaves
                self._ray.stop(self.launch.ray_job_id)

    def _ask_ray(self) -> tuple[Result | Reason | None, Reason | None]:
        """How the launch has ended, and why that cannot be told."""
        if not (self._ray and self.launch) or self._result:
            return None, None
        try:
            if not (job := self._ray.ended(self.launch.ray_job_id)):
                return None, None
            self._read_folder()  # the result may have come since the last look
            return None if self._result else self._ray.why_it_ended(job, self.launch), None
        except RayUnavailableError as error:
            return None, Reason(Cause.NO_RAY, str(error))

    def _read_folder(self) -> None:
        self._read_at = time.monotonic()
        try:
            launch = Launch.latest(self._folder)
            if self.launch and launch.run.launch != self.launch.run.launch:
                self.status = self.heartbeat = None
            self.launch, self._stop_in_folder = launch, self._folder.read_stop()
            # A damaged heartbeat or status is only a lack of news.
            with suppress(ValueError):
                self.heartbeat = launch.read_heartbeat()
            result = launch.read_result()
            with suppress(ValueError):  # after the result, so that it has the last figures
                status = self._folder.read_status()
                if status and status.launch == launch.run.launch:
                    self.status = status
            self._result, self.failure = result, None
        except (OSError, ValueError) as error:
            self.failure = error


def restart_notice(decision: Decision) -> str | None:
    assert decision.reason
    is_planned = decision.reason.cause is Cause.SHUTDOWN
    return None if is_planned else f"{decision.reason.text}, so the job was queued again"


def _as_reason(failure: Exception | None) -> Reason | None:
    cause = Cause.STORAGE if isinstance(failure, OSError) else Cause.DAMAGED
    return Reason(cause, str(failure)) if failure else None
