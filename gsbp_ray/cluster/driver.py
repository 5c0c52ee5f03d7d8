"""The driver of a job: runs Ray Train, keeps the run's log and heartbeat, and writes its result.

python -m gsbp_ray.cluster.driver STORAGE RUN_ID LAUNCH
"""

import logging
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from typing import Any, NoReturn

import ray
from ray.train import WorkerGroupError

from gsbp_ray.cluster.failures import Failure, diagnose, explain
from gsbp_ray.cluster.node_checks import require_files
from gsbp_ray.cluster.on_worker import OnWorker
from gsbp_ray.cluster.ray_train import join_cluster, make_trainer, node_resources
from gsbp_ray.errors import SetupError
from gsbp_ray.runs.log_capture import LogCapture
from gsbp_ray.runs.periodic import periodically
from gsbp_ray.runs.storage import Storage, unshared_storage
from gsbp_ray.spec.records import ON_REQUEST, Heartbeat, Result

logger = logging.getLogger("gsbp_ray.cluster.driver")

HEARTBEAT_S = 5
# Ray takes a moment to see that the last attempt's workers have gone.
ROOM_POLL_S = 0.2


def train_worker(config: dict[str, Any]) -> None:
    OnWorker("gsbp_ray.cluster.worker", "train_worker")(config)


class Driver:
    def __init__(self, storage: Storage, run_id: str, launch: int = 0) -> None:
        self._storage, self._folder = storage, storage.folder(run_id)
        run = self._folder.read_run()
        if run is None:
            sys.exit(unshared_storage(storage.location))
        self._run, self._cluster, self._launch = run, run.spec.cluster, launch
        self._leave_if_replaced()
        self._log = LogCapture(self._folder)
        self._ending = threading.RLock()
        self._joined = False
        self._failure: Failure | None = None
        self._shortfall: str | None = None
        self._busy: str | None = None
        self._notice: str | None = None
        self._beat_at = 0.0
        self._had_room_at = time.monotonic()

    def run(self) -> NoReturn:
        stopped = Result(state="stopped", reason="stopped through Ray")
        signal.signal(signal.SIGTERM, lambda *_: self._end(stopped))
        with periodically(self._watch, 1.0), periodically(self._keep_records, 1.0):
            try:
                result = self._train()
            except Exception as error:
                if not isinstance(error, SetupError):
                    logger.exception("The driver failed.")
                result = Result(state="failed", reason=explain(error, "in the job's driver"))
            self._end(result)

    def _train(self) -> Result:
        join_cluster(self._cluster)
        self._joined, self._had_room_at = True, time.monotonic()
        for tries in range(1, self._cluster.max_failures + 2):
            self._await_room()
            if tries == 1:
                require_files(self._storage.location, self._folder.id, self._run)
            attempt = self._folder.begin_attempt()
            run_id = self._folder.id
            config = {"storage": self._storage.location, "run_id": run_id, "attempt": attempt}
            name = f"{run_id}-{attempt}"
            try:
                make_trainer(train_worker, config, self._cluster, self._folder, name).fit()
            except WorkerGroupError as error:
                self._failure = failure = diagnose(error.worker_failures)
                logger.error("Attempt %d failed: %s", attempt + 1, failure.reason)
                if not failure.worth_retrying:
                    break
                if reason := self._folder.stop_reason():
                    return Result(state="stopped", reason=reason)
                if tries <= self._cluster.max_failures:
                    self._notice = f"the workers were restarted after a fault: {failure.reason}"
            else:
                status = self._folder.read_status()
                assert status is not None
                if status.progress.step == status.progress.total_steps:
                    return Result(state="succeeded")
                return Result(state="stopped", reason=self._folder.stop_reason() or ON_REQUEST)
        return Result(state="failed", reason=failure.reason)

    def _await_room(self) -> None:
        """`_watch` ends the wait if it is in vain."""
        demand = None
        while self._cluster.shortfall(nodes := node_resources()):
            # An autoscaler adds nodes for a pending placement group.
            bundles = [self._cluster.worker_resources(nodes)] * self._cluster.workers
            demand = demand or ray.util.placement_group(bundles)
            time.sleep(1)
        if demand:
            ray.util.remove_placement_group(demand)
        while busy := self._cluster.crowding(nodes, ray.available_resources(), "other jobs"):
            self._busy = busy
            time.sleep(ROOM_POLL_S)
        self._busy = None

    def _leave_if_replaced(self) -> None:
        """A service that has lost touch with this driver starts another. Only one may write."""
        run = self._folder.read_run()
        if run is None or run.launch != self._launch:
            print("The run has been deleted, or launched again.", flush=True)
            os._exit(1)

    def _watch(self) -> None:
        """Ray itself would wait for ever for workers that no node can hold."""
        self._leave_if_replaced()
        if reason := self._folder.stop_reason():
            status = self._folder.read_status()
            if self._shortfall or self._busy or status is None or status.launch != self._launch:
                self._end(Result(state="stopped", reason=reason))  # there is nothing to save
        if not self._joined:
            return
        self._shortfall = self._cluster.shortfall(node_resources())
        if self._shortfall is None:
            self._had_room_at = time.monotonic()
            return
        # A job that has run has lost a node, which may come back.
        has_run = self._folder.read_status() is not None
        patience_s = max(self._cluster.scale_up_wait_s, self._cluster.timeout_s * has_run)
        if time.monotonic() - self._had_room_at >= patience_s:
            earlier = f" Before that, {self._failure.reason}" if self._failure else ""
            lost = "a node was lost: " * has_run
            self._end(Result(state="failed", reason=f"{lost}{self._shortfall}.{earlier}"))

    def _keep_records(self) -> None:
        if time.monotonic() - self._beat_at >= HEARTBEAT_S:
            self._beat_at = time.monotonic()
            waiting_for = self._busy and f"waiting for room: {self._busy}"
            if self._shortfall:
                waiting_for = f"waiting for nodes: {self._shortfall}"
            self._folder.write_heartbeat(Heartbeat(waiting_for=waiting_for, notice=self._notice))
        self._log.write_if_due()

    def _end(self, result: Result) -> NoReturn:
        """From any thread. Ray ends the workers when their driver is gone."""
        with self._ending:
            with suppress(OSError):
                self._leave_if_replaced()
            reason = " ".join((result.reason or "").split())
            logger.info("The job %s%s", result.state, f": {reason}" if reason else ".")
            # On a full disk, the service finds the line above in Ray's own log.
            with suppress(OSError):
                self._log.write()
            with suppress(OSError):
                self._folder.write_result(Result(state=result.state, reason=result.reason))
            sys.stdout.flush()
            os._exit(0 if result.state == "succeeded" else 1)


if __name__ == "__main__":
    Driver(Storage(sys.argv[1]), sys.argv[2], int(sys.argv[3])).run()
