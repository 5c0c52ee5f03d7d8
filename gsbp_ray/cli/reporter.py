"""Takes a script's records to GSBP_STORAGE or GSBP_URL. The script starts it, and feeds its input.

It is a process of its own, so that neither its imports nor a slow link touch the training.
"""

import json
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable

from pydantic import ValidationError

from gsbp_api.client import Client, ServiceError
from gsbp_ray.errors import SetupError
from gsbp_ray.records.reports import Ending, Report, RunningScript, ScriptRecord
from gsbp_ray.runs.launch import ReplacedError
from gsbp_ray.runs.recording.recorder import chunk_interval_s
from gsbp_ray.runs.recording.reported_run import ReportedRun
from gsbp_ray.runs.storage import Storage, new_run_id
from gsbp_ray.runs.store.outage import StorageTimeoutError
from gsbp_ray.script.report_pipe import MOST_WAITING
from gsbp_ray.spec.reading import MAX_SPEC_BYTES

_CUT_OFF = "the script was killed, or left without Python's clean-up"


class _Messages:
    """Reads all the while, so that the script never finds its pipe full."""

    def __init__(self) -> None:
        self.script: RunningScript | None = None
        self.records: deque[ScriptRecord] = deque(maxlen=MOST_WAITING)
        self.ending = Ending(error=_CUT_OFF)
        self.has_ended = threading.Event()
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self) -> None:
        for line in sys.stdin:
            try:
                message = json.loads(line)
                if "ending" in message:
                    self.ending = Ending(**message["ending"])
                    break
                if "script" in message:
                    self.script = RunningScript(**message["script"])
                else:
                    self.records.append(ScriptRecord(**message))
            except ValueError as error:
                _say(f"a record is left out: {error}")
        self.has_ended.set()

    def take(self) -> list[ScriptRecord]:
        """As many as a request may hold."""
        taken, size = [], 0
        while self.records and size < MAX_SPEC_BYTES / 3:
            taken.append(self.records.popleft())
            size += len(taken[-1].model_dump_json())
        return taken


def main() -> None:
    messages, run_id = _Messages(), new_run_id()
    try:
        if os.environ.get("GSBP_STORAGE"):
            storage = Storage()
            place, least_s = f"in {storage.location}", storage.poll_interval_s
            deliver = ReportedRun(storage.folder(run_id)).take
        else:
            client = Client()
            place, least_s = "at GSBP_URL", 0

            def deliver(report: Report) -> None:
                client.report(run_id, report)

        _keep_delivering(messages, deliver, max(least_s, 1), f"the run is {run_id} {place}")
    except (SetupError, ServiceError, ReplacedError, ValidationError) as error:
        _say(f"training goes on, but is not reported: {error}")
        messages.has_ended.wait()


def _keep_delivering(
    messages: _Messages, deliver: Callable[[Report], None], least_s: float, where: str
) -> None:
    began, exists, has_failed = time.monotonic(), False, False
    taken: list[ScriptRecord] = []
    while True:
        is_last = messages.has_ended.wait(chunk_interval_s(time.monotonic() - began, least_s))
        # The run's spec is fixed once it exists, and the script's settings come with its steps.
        has_stepped = any(record.step for record in [*taken, *messages.records.copy()])
        try:
            while exists or has_stepped or is_last:
                taken = taken or messages.take()
                is_all = not messages.records
                ending = messages.ending if is_last and is_all else None
                deliver(
                    Report(script=None if exists else messages.script, records=taken, ending=ending)
                )
                if not exists:
                    _say(where)
                taken, exists, has_failed = [], True, False
                if is_all:
                    break
        except (OSError, StorageTimeoutError, ServiceError) as error:
            if isinstance(error, ServiceError) and (error.status or 500) < 500:
                raise
            if is_last or not has_failed:
                _say(f"the run {'was not' if is_last else 'cannot be'} reported: {error}")
            has_failed = True
        if is_last:
            return


def _say(text: str) -> None:
    print(f"gsbp-ray: {text}", file=sys.stderr, flush=True)


if __name__ == "__main__":
    main()
    os._exit(0)  # the thread may still hold the input
