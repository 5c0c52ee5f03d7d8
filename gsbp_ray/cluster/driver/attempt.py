"""One group of workers, run by Ray Train from a thread of the driver."""

import logging
import secrets
import threading
import time
from typing import Any

from ray.train import TrainingFailedError

from gsbp_ray.cluster.driver.ray_train import make_trainer
from gsbp_ray.cluster.driver.requirements import install_requirements
from gsbp_ray.cluster.failures import diagnose, explain
from gsbp_ray.cluster.interruptions import Interruptions
from gsbp_ray.cluster.node_checks import inspect_data, on_nodes, require_files
from gsbp_ray.cluster.nodes import usable_nodes
from gsbp_ray.cluster.on_worker import OnWorker
from gsbp_ray.errors import SetupError
from gsbp_ray.records.causes import STOPS, Cause, Interruption, Reason
from gsbp_ray.runs.launch import Launch
from gsbp_ray.runs.store.checkpoints import attempt_of
from gsbp_ray.runs.store.outage import Outage, StorageTimeoutError
from gsbp_ray.spec.sites import Address

logger = logging.getLogger(__name__)

_STOPPED = Reason(Cause.REQUESTED, STOPS[Cause.REQUESTED])
_ENDINGS = {
    Interruption.NONE: Reason(Cause.FINISHED),
    Interruption.RESIZE: Reason(Cause.RESIZED, "the cluster had room for more workers"),
    Interruption.PREEMPTION: Reason(Cause.NODE_LOST, "a node was preempted"),
    Interruption.STOP: _STOPPED,
    Interruption.STOP_NOW: _STOPPED,
}


def train_worker(config: dict[str, Any]) -> Interruption:
    module = "script" if config["run"].spec.script else "task"
    return OnWorker(f"gsbp_ray.cluster.worker.{module}", "train_worker")(config)


class Attempt:
    """It starts when it is made."""

    def __init__(self, storage: str, launch: Launch, is_first: bool, hub: Address | None) -> None:
        self._hub = hub
        self._storage, self._launch, self._is_first = storage, launch, is_first
        self._folder, self._cluster = launch.folder, launch.run.spec.cluster
        self._outage = Outage("use the run's folder", self._cluster.storage_timeout_s)
        self.interruptions = Interruptions(secrets.token_hex(8))
        self.number: int | None = None
        self.ending: Reason | None = None
        self.saved_checkpoint = False
        self._has_trained = False
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def wait(self, seconds: float) -> None:
        self._thread.join(seconds)

    def may_be_training(self) -> bool:
        try:
            if not self._has_trained and (status := self._folder.read_status()):
                self._has_trained = self.number is not None and status.attempt == self.number
        except (OSError, ValueError):
            return True
        return self._has_trained

    def _run(self) -> None:
        try:
            self.ending = self._train()
        except Exception as error:
            if not isinstance(error, SetupError | StorageTimeoutError):
                logger.exception("The driver failed.")
            cause = Cause.STORAGE if isinstance(error, StorageTimeoutError) else Cause.JOB_ERROR
            self.ending = Reason(cause, explain(error, "in the job's driver"))

    def _train(self) -> Reason:
        folder, run = self._folder, self._launch.run
        self.number = self._outage.retry(folder.begin_attempt)
        if self._is_first:
            self._outage.retry(lambda: require_files(self._storage, folder.id, run))
            if report := inspect_data(run, self._outage.retry(folder.earlier_data)):
                self._outage.retry(lambda: folder.write_data_report(report))
        environment = install_requirements(run) if run.spec.script else None
        nodes, began_at = _ids(usable_nodes()), time.time()
        config = {
            "storage": self._storage,
            "run_id": folder.id,
            "run": run,
            "attempt": self.number,
            "interruptions": self.interruptions,
            "hub": self._hub,
        }
        name = f"{folder.id}-{self.number}"
        try:
            trainer = make_trainer(
                train_worker,
                config,
                self._cluster,
                folder,
                name,
                self.interruptions,
                script_environment=environment,
            )
            result: Any = trainer.fit()  # mypy sees Ray Train's first version
            ending = _ENDINGS[result.return_value]
        except TrainingFailedError as error:
            ending = diagnose(error)
            if ending.cause is Cause.WORKER_LOST and nodes - _answering_nodes():
                ending = Reason(Cause.NODE_LOST, "a node was lost")
            logger.error("Attempt %d failed: %s", self.number + 1, str(ending.text).split("\n")[0])
        self.interruptions.forget()
        if ending.cause in (Cause.RESIZED, Cause.NODE_LOST):
            self.saved_checkpoint = self._outage.retry(lambda: self._has_saved_since(began_at))
        return ending

    def _has_saved_since(self, moment: float) -> bool:
        if self._launch.run.spec.script:
            files = self._folder.script_folder().rglob("*")
            return any(path.lstat().st_mtime > moment for path in files)
        return any(attempt_of(name) == self.number for name in self._folder.checkpoints.committed())


def _ids(nodes: list[dict[str, Any]]) -> set[str]:
    return {node["NodeID"] for node in nodes}


def _answering_nodes() -> set[str]:
    """Workers notice a dead node long before Ray does, which would place the next ones on it."""
    if len(nodes := usable_nodes()) > 1:
        on_nodes(nodes, lambda: None)
    return _ids(usable_nodes())
