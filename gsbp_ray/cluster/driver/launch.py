"""The driver of a launch: observes its attempts, and does what `lifecycle.decide` says."""

import logging
import signal
import sys
import time
from contextlib import suppress
from typing import NoReturn

from gsbp_ray.cluster.driver.attempt import Attempt
from gsbp_ray.cluster.driver.capacity import Capacity
from gsbp_ray.cluster.driver.job_hub import JobHub
from gsbp_ray.cluster.driver.ray_train import join_cluster
from gsbp_ray.cluster.driver.records import DriverRecords
from gsbp_ray.cluster.failures import explain
from gsbp_ray.errors import SetupError
from gsbp_ray.records.causes import Cause, Interruption, Reason, strongest_stop
from gsbp_ray.records.run import Heartbeat, Result
from gsbp_ray.runs.duration import Duration
from gsbp_ray.runs.launch import Launch
from gsbp_ray.runs.lifecycle import Action, Decision, Observed, Phase, Role, decide
from gsbp_ray.runs.periodic import periodically
from gsbp_ray.runs.storage import Storage, unshared_storage
from gsbp_ray.runs.store.outage import Outage
from gsbp_ray.spec.job import ClusterSpec
from gsbp_ray.spec.stored import checked

logger = logging.getLogger(__name__)

WAITING_TICK_S, TRAINING_TICK_S = 0.2, 0.5
_INTERRUPTIONS = {
    Action.ASK_TO_STOP: Interruption.STOP,
    Action.ASK_TO_STOP_NOW: Interruption.STOP_NOW,
}


class Driver:
    def __init__(self, storage: Storage, run_id: str, launch: int = 0) -> None:
        self._storage, folder = storage, storage.folder(run_id)
        run = Outage("read the run", ClusterSpec().storage_timeout_s).retry(folder.read_run)
        if run is None:
            sys.exit(unshared_storage(storage.location))
        if run.launch != launch:
            sys.exit("The run has been launched again.")
        self._launch, self._cluster = Launch(folder, run), run.spec.cluster
        self._records, self._capacity = DriverRecords(self._launch), Capacity(self._cluster)
        self._attempt: Attempt | None = None
        self._hub: JobHub | None = None
        self._attempts, self._faults = 0, run.losses
        self._signal: Cause | None = None
        self._last_fault: str | None = None
        self._notice: str | None = None
        self._stop_duration, self._shortfall_duration = Duration(), Duration()

    def run(self) -> NoReturn:
        with periodically(self._records.keep, 0.5):
            try:
                checked(self._launch.run.spec)  # another release may have accepted it
                join_cluster(self._cluster, self._launch.run.spec.script)
                if (sites := self._launch.run.spec.sites) and not self._launch.run.has_joined:
                    self._hub = JobHub(self._launch.folder.hub().path, sites)
                for number in signal.SIGTERM, signal.SIGINT:  # after Ray has set its own
                    signal.signal(number, self._note_signal)
                while True:
                    self._act(decide(self._observe()))
            except Exception as error:
                if not isinstance(error, SetupError):
                    logger.exception("The driver failed.")
                reason = explain(error, "in the job's driver")
                self._end(Result(state="failed", cause=Cause.JOB_ERROR, reason=reason))

    def _note_signal(self, *_: object) -> None:
        self._signal = Cause.TERMINATED

    def _observe(self) -> Observed:
        attempt, stop = self._attempt, strongest_stop(self._records.stop, self._signal)
        if self._hub:
            self._hub.keep_running()
        crowding = None if attempt else self._capacity.ask()
        if attempt is None:
            phase = Phase.WAITING
        else:  # which of the two matters only to a stop, and takes a read to tell
            phase = Phase.STARTING if stop and not attempt.may_be_training() else Phase.TRAINING
        ending = attempt.ending if attempt else None
        return Observed(
            self._cluster,
            Role.DRIVER,
            phase,
            faults=self._faults,
            stop=self._stop_duration.of(stop),
            ending=ending,
            saved_checkpoint=bool(ending and attempt and attempt.saved_checkpoint),
            storage_trouble=self._records.trouble,
            waiting=Reason(Cause.NO_ROOM, f"waiting for room: {crowding}") if crowding else None,
            shortfall=self._shortfall_duration.of(self._capacity.shortfall()),
            had_enough_nodes=self._attempts > 0 or self._launch.run.losses > 0,
            last_fault=self._last_fault,
        )

    def _act(self, decision: Decision) -> None:
        action, waiting = decision.action, decision.reason
        if action is Action.END:
            self._end(decision.as_result())
        elif action is Action.START:
            self._capacity.stop_asking()
            if not self._attempts and (idle := self._capacity.idle_gpus()):
                logger.warning(f"Note: {idle}.")
                self._notice = idle
            hub = self._hub.address if self._hub else None
            self._attempt = Attempt(self._storage.location, self._launch, not self._attempts, hub)
            self._attempts += 1
        elif action is Action.RESTART:
            self._records.end_attempt()
            self._note_restart(decision)
            self._attempt, self._faults, waiting = None, decision.faults, None
        elif action in _INTERRUPTIONS and self._attempt:
            self._attempt.interruptions.send(_INTERRUPTIONS[action])
        cause, waiting_for = waiting or (None, None)
        self._records.heartbeat = Heartbeat(
            waiting_for=waiting_for,
            cause=cause,
            notice=self._notice,
            faults=self._faults,
            stop=self._signal,
        )
        if self._attempt:
            self._attempt.wait(TRAINING_TICK_S)
        elif action is not Action.RESTART:
            time.sleep(WAITING_TICK_S)

    def _note_restart(self, decision: Decision) -> None:
        assert decision.reason
        if decision.faults > self._faults:
            self._last_fault = decision.reason.text
            self._notice = f"the workers were restarted after a fault: {decision.reason.text}"
        else:
            self._notice = f"the workers were restarted, as {decision.reason.text}"
        limit = self._cluster.max_failures
        logger.info(f"Note: {self._notice}. Faults so far: {decision.faults} of {limit}.")

    def _end(self, result: Result) -> NoReturn:
        """Ray ends the workers when their driver is gone."""
        if self._attempt and not self._attempt.ending:
            with suppress(Exception):  # Ray itself may be what has failed
                self._attempt.interruptions.forget()
        if self._hub:
            self._hub.close()
        self._records.finish(result)
