"""The folder of a script that runs outside any job, and only reports."""

import threading

from gsbp_ray.records.causes import Cause
from gsbp_ray.records.reports import Report
from gsbp_ray.records.run import Heartbeat, Result, Run
from gsbp_ray.runs.launch import Launch, ReplacedError
from gsbp_ray.runs.recording.script_recorder import ScriptRecorder
from gsbp_ray.runs.store.folder import RunFolder


class ReportedRun:
    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._lock = folder, threading.Lock()
        self._recorder: ScriptRecorder | None = None

    def take(self, report: Report) -> None:
        """Raises `ReplacedError` where no further report would be taken either."""
        with self._lock:
            launch = self._launch_for(report)
            if not (recorder := self._recorder):
                recorder = ScriptRecorder(launch, self._folder.begin_attempt())
                recorder.begin_script()
                self._recorder = recorder
            for record in report.records:
                recorder.add_record(record)
            recorder.flush()
            launch.write_heartbeat(Heartbeat())
            if report.ending and (error := report.ending.error):
                launch.write_result(Result(state="failed", cause=Cause.JOB_ERROR, reason=error))
            elif report.ending:
                launch.write_result(Result(state="succeeded", cause=Cause.FINISHED))

    def _launch_for(self, report: Report) -> Launch:
        if not (run := self._folder.read_run()) and report.script:
            self._folder.write_run(run := Run(spec=report.script.as_spec(), is_reported=True))
        if not (run and run.is_reported):
            raise ReplacedError("there is no such run of a script")
        if result := (launch := Launch(self._folder, run)).read_result():
            raise ReplacedError(f"the run counts as {result.state}")
        return launch
