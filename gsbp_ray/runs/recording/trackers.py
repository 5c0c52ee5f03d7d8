"""Copies a run's metrics to MLflow and to Weights & Biases, beside the training.

Where they go is for the operator to say, in each library's own environment variables.
"""

import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

from gsbp_ray.errors import SetupError
from gsbp_ray.extras import optional_module
from gsbp_ray.records.run import Metric, now
from gsbp_ray.runs.periodic import periodically
from gsbp_ray.spec.job import JobSpec

logger = logging.getLogger(__name__)

PROJECT = "gsbp-ray"
SEND_EVERY_S = 5
PATIENCE_AT_THE_END_S = 30  # W&B's own has no end, and the job would keep its GPUs


class Tracker(Protocol):
    last_step: int  # that it has, perhaps from an earlier attempt

    def log(self, metric: Metric) -> None: ...

    def close(self, how: str) -> None:
        """`how` is FINISHED, KILLED or FAILED."""


class Mlflow:
    def __init__(self, run_id: str, spec: JobSpec) -> None:
        if not os.environ.get("MLFLOW_TRACKING_URI"):
            raise SetupError("training.mlflow: set MLFLOW_TRACKING_URI for the workers")
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        # Its own retries would hold a job up for minutes.
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "2")
        self._mlflow = mlflow = optional_module("mlflow", "mlflow", "training.mlflow")
        self._client = client = mlflow.MlflowClient()
        name = os.environ.get("MLFLOW_EXPERIMENT_NAME") or PROJECT
        known = client.get_experiment_by_name(name)
        experiment = known.experiment_id if known else client.create_experiment(name)
        runs = client.search_runs([experiment], f"tags.gsbp_run = '{run_id}'")
        tags = {"gsbp_run": run_id}
        self._id = (runs or [client.create_run(experiment, None, tags, spec.name)])[0].info.run_id
        if runs:
            client.update_run(self._id, "RUNNING")
        else:
            settings = [mlflow.entities.Param(k, str(v)) for k, v in _settings(spec).items()]
            client.log_batch(self._id, params=settings)
        self.last_step = max(
            (m.step for m in client.get_metric_history(self._id, "loss")), default=0
        )

    def log(self, metric: Metric) -> None:
        at, entry = round(1000 * now().timestamp()), self._mlflow.entities.Metric
        figures = [entry(name, value, at, metric.step) for name, value in metric.figures().items()]
        self._client.log_batch(self._id, figures)

    def close(self, how: str) -> None:
        self._client.set_terminated(self._id, how)


class Wandb:
    def __init__(self, run_id: str, spec: JobSpec) -> None:
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
        wandb = optional_module("wandb", "wandb", "training.wandb")
        self._run = wandb.init(
            project=os.environ.get("WANDB_PROJECT") or PROJECT,
            id=run_id,
            name=spec.name,
            config=_settings(spec),
            resume="allow",
            settings=wandb.Settings(
                console="off", quiet=True, finish_timeout=PATIENCE_AT_THE_END_S
            ),
        )
        self.last_step = self._run.step - 1

    def log(self, metric: Metric) -> None:
        self._run.log(metric.figures(), step=metric.step, commit=True)

    def close(self, how: str) -> None:
        self._run.finish(exit_code=int(how == "FAILED"))


class _Outbox:
    """A tracker that fails in mid-run gets its records later, and never ends the job."""

    def __init__(self, name: str, tracker: Tracker) -> None:
        self._name, self._tracker = name, tracker
        self.unsent: list[Metric] = []
        self._sending, self._is_failing = threading.Lock(), False

    def send(self) -> None:
        with self._sending, self._noting_failure():
            while self.unsent:
                if (metric := self.unsent[0]).step > self._tracker.last_step:
                    self._tracker.log(metric)
                    self._tracker.last_step = metric.step
                del self.unsent[0]

    def close(self, how: str) -> None:
        self.send()
        if self.unsent:
            logger.warning(f"{self._name} lacks the records from step {self.unsent[0].step} on.")
        with self._noting_failure():
            self._tracker.close(how)

    @contextmanager
    def _noting_failure(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if not self._is_failing:
                logger.warning(f"{self._name} failed, and training goes on: {error}")
            self._is_failing = True
        else:
            self._is_failing = False


@contextmanager
def tracking(run_id: str, spec: JobSpec, total_steps: int) -> Iterator[Callable[[Metric], None]]:
    """Yields what takes each record. A tracker that cannot even be opened is an error."""
    wanted: dict[str, tuple[bool, Callable[..., Tracker]]] = {
        "mlflow": (spec.training.mlflow, Mlflow),
        "wandb": (spec.training.wandb, Wandb),
    }
    outboxes: list[_Outbox] = []
    how = "KILLED"

    def add(metric: Metric) -> None:
        nonlocal how
        how = "FINISHED" if metric.step == total_steps else how
        for outbox in outboxes:
            outbox.unsent.append(metric)

    with ExitStack() as stack:
        for name, (is_wanted, kind) in wanted.items():
            if is_wanted:
                outboxes.append(outbox := _Outbox(name, _opened(name, kind, run_id, spec)))
                stack.callback(lambda closing: closing.close(how), outbox)
                stack.enter_context(periodically(outbox.send, SEND_EVERY_S))
        try:
            yield add
        except BaseException:
            how = "FAILED"
            raise


def _opened(name: str, kind: Callable[..., Tracker], run_id: str, spec: JobSpec) -> Tracker:
    try:
        return kind(run_id, spec)
    except SetupError:
        raise
    except Exception as error:
        raise SetupError(f"training.{name}: cannot start its run: {error}") from error


def _settings(spec: JobSpec) -> dict[str, Any]:
    sections = spec.model_dump(exclude={"compression": {"decisions"}}, exclude_none=True)
    return {
        f"{section}.{name}": value
        for section, values in sections.items()
        if isinstance(values, dict)
        for name, value in values.items()
    }
