"""A driver's dealings with its run's folder: the heartbeat, the log, a stop and the result."""

import logging
import math
import os
import sys
import threading
import time
from contextlib import suppress
from typing import NoReturn

from gsbp_ray.records.causes import Cause, Reason, strongest_stop
from gsbp_ray.records.run import Heartbeat, Result, now
from gsbp_ray.runs.duration import Duration
from gsbp_ray.runs.launch import Launch, ReplacedError
from gsbp_ray.runs.lifecycle import Lasting
from gsbp_ray.runs.recording.log_capture import LogCapture
from gsbp_ray.runs.recording.script_output import print_script_output
from gsbp_ray.runs.store.outage import Outage, StorageTimeoutError

logger = logging.getLogger(__name__)

HEARTBEAT_S = 5


class DriverRecords:
    def __init__(self, launch: Launch) -> None:
        self._launch, self._log = launch, LogCapture(launch.folder)
        self._interval_s = launch.folder.files.poll_interval_s
        self._lock, self._trouble_duration = threading.Lock(), Duration()
        self._written: Heartbeat | None = None
        self._done_at = dict.fromkeys(("check", "stop", "beat"), -math.inf)
        self.heartbeat = Heartbeat(faults=launch.run.losses)
        self.stop: Cause | None = None
        self.trouble: Lasting[Reason] | None = None
        self.keep()  # a stop that is already there keeps the workers from starting

    def keep(self) -> None:
        """Call it often, beside the driver's loop, which a slow storage must not hold up."""
        with self._lock:
            try:
                self._keep()
            except OSError as error:
                self.trouble = self._trouble_duration.of(Reason(Cause.STORAGE, str(error)))
            else:
                self.trouble = self._trouble_duration.of(None)

    def end_attempt(self) -> None:
        with self._lock, suppress(OSError):
            self._print_script_output(is_over=True)

    def finish(self, result: Result) -> NoReturn:
        """Ends the process."""
        self.end_attempt()
        reason = " ".join((result.reason or "").split())
        # Where the result cannot be written, the service finds this line in Ray's own log.
        logger.info("The job %s%s", result.state, f": {reason}" if reason else ".")
        waits = result.cause not in (Cause.STORAGE, Cause.FORCED)
        limit_s = self._launch.run.spec.cluster.storage_timeout_s * waits

        def write() -> None:
            self._leave_if_replaced()
            self._log.write()
            self._launch.write_result(result)

        with self._lock:
            with suppress(StorageTimeoutError):
                Outage("write the result", limit_s).retry(write)
            _leave(0 if result.state == "succeeded" else 1)

    def _keep(self) -> None:
        # After a failure everything is due, so that only a write that works ends the trouble.
        if self._is_due("check", max(1, 2 * self._interval_s)):
            self._leave_if_replaced()
        if self._is_due("stop", self._interval_s / 5):
            self.stop = strongest_stop(self.stop, self._launch.folder.read_stop())
        beat = self.heartbeat
        has_news = (
            not self._written or beat.model_copy(update={"at": self._written.at}) != self._written
        )
        if has_news or self._is_due("beat", HEARTBEAT_S):
            self._launch.write_heartbeat(beat.model_copy(update={"at": now()}))
            self._written = beat
        self._print_script_output(is_over=False)
        self._log.write_if_due()

    def _print_script_output(self, is_over: bool) -> None:
        if self._launch.run.spec.script:
            print_script_output(self._launch.folder.files, is_over)

    def _is_due(self, task: str, interval_s: float) -> bool:
        if is_due := bool(self.trouble) or time.monotonic() - self._done_at[task] >= interval_s:
            self._done_at[task] = time.monotonic()
        return is_due

    def _leave_if_replaced(self) -> None:
        """Whoever has lost touch with this driver ends its launch, or starts another."""
        try:
            self._launch.require_current()
            with suppress(ValueError):
                if self._launch.read_result():
                    raise ReplacedError("the job has been ended")
        except ReplacedError as error:
            print(f"Leaving, as {error}.")
            _leave(1)


def _leave(code: int) -> NoReturn:
    sys.stdout.flush()
    os._exit(code)
