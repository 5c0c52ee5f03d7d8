"""All that jobs use of Ray's private interfaces, each for lack of a public one.

After an upgrade of Ray, tests/jobs/test_ray_internals.py names what has changed.
"""

import logging
from collections.abc import Callable
from typing import Any

from ray._private import state
from ray.experimental import internal_kv
from ray.train.v2._internal.callbacks import DatasetsCallback
from ray.train.v2._internal.callbacks.placement_group_callback import PlacementGroupCleanerCallback
from ray.train.v2._internal.execution.context import get_train_context
from ray.train.v2._internal.execution.scaling_policy import (
    ElasticScalingPolicy,
    NoopDecision,
    ResizeDecision,
    ScalingDecision,
)
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

Resources = dict[str, dict[str, float]]  # by the node's id

# Or a job's log would say so every few seconds.
logging.getLogger(ElasticScalingPolicy.__module__).addFilter(
    lambda record: not record.getMessage().startswith("Did not detect any changes")
)


def draining_nodes() -> set[str]:
    return set(state.state.get_draining_nodes())


def available_resources() -> Resources:
    return state.available_resources_per_node()


def put_value(key: str, value: bytes, overwrites: bool) -> None:
    """In the head's key-value store. An actor would take a process for each job."""
    internal_kv._internal_kv_put(key, value, overwrites)


def get_value(key: str) -> bytes | None:
    return internal_kv._internal_kv_get(key)


def delete_value(key: str) -> None:
    internal_kv._internal_kv_del(key)


def watch_for_preemption() -> Callable[[], bool]:
    """On a worker. `ray.train.get_preemption_info` waits until all workers have called it."""
    context = get_train_context().preemption_context
    return lambda: context.preemption_info is not None


def as_raised(error: BaseException) -> BaseException:
    """Ray wraps what a worker raised, to keep its traceback."""
    return getattr(error, "_base_exc", error)


def why_unhealthy(error: BaseException) -> BaseException | None:
    """Of a worker that has died, or does not answer."""
    return getattr(error, "health_check_failure", None)


class Trainer(DataParallelTrainer):
    """The base of Ray's TorchTrainer, less two helpers that each take a process and seconds.

    No Ray data set is served. And the placement group needs no cleaner: a driver does not outlive
    its controller's death, and Ray removes the groups of a driver that has ended.
    """

    scaling_policy: "ElasticPolicy | None" = None

    def _initialize_and_run_controller(self, **arguments: Any) -> Any:
        arguments["scaling_policy"] = self.scaling_policy or arguments["scaling_policy"]
        return super()._initialize_and_run_controller(**arguments)

    def _create_default_callbacks(self) -> list[Any]:
        needless = DatasetsCallback, PlacementGroupCleanerCallback
        return [c for c in super()._create_default_callbacks() if not isinstance(c, needless)]


class ElasticPolicy(ElasticScalingPolicy):
    """Ray Train's, with two changes."""

    def __init__(
        self, scaling_config: Any, ask_to_resize: Callable[[], None], free: Callable[[], Resources]
    ) -> None:
        super().__init__(scaling_config)
        self._ask_to_resize, self._free = ask_to_resize, free
        self._running_workers = 0

    def make_decision_for_running_worker_group(
        self, worker_group_state: Any, worker_group_status: Any
    ) -> ScalingDecision:
        """Ray would end the workers at once, and lose their steps since the last checkpoint."""
        self._running_workers = worker_group_state.num_workers
        decision = super().make_decision_for_running_worker_group(
            worker_group_state, worker_group_status
        )
        if isinstance(decision, ResizeDecision):
            self._ask_to_resize()
        return NoopDecision()

    def _get_reserved_resources(self) -> Resources:
        """What is free, and what the workers hold.

        Ray's own account is up to 20 s old, leaves out work other than Ray Train's and Ray Data's,
        and keeps a killed job's share for three minutes.
        """
        each = self.scaling_config._resources_per_worker_not_none
        return self._free() | {f"worker {n}": each for n in range(self._running_workers)}
