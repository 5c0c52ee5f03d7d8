"""Ray Train's elastic scaling policy, with two changes."""

import logging
from typing import Any

from ray.train.v2._internal.execution.scaling_policy import (
    ElasticScalingPolicy,
    NoopDecision,
    ResizeDecision,
    ScalingDecision,
)

from gsbp_ray.cluster.interruptions import Interruptions
from gsbp_ray.cluster.nodes import free_resources
from gsbp_ray.spec.causes import Interruption

# Or a job's log would say so every few seconds.
logging.getLogger(ElasticScalingPolicy.__module__).addFilter(
    lambda record: not record.getMessage().startswith("Did not detect any changes")
)


class ElasticPolicy(ElasticScalingPolicy):
    def __init__(self, scaling_config: Any, interruptions: Interruptions) -> None:
        super().__init__(scaling_config)
        self._interruptions = interruptions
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
            self._interruptions.send(Interruption.RESIZE)
        return NoopDecision()

    def _get_reserved_resources(self) -> dict[str, dict[str, float]]:
        """What is free, and what the workers hold.

        Ray's own account is up to 20 s old, leaves out work other than Ray Train's and Ray Data's,
        and keeps a killed job's share for three minutes.
        """
        each = self.scaling_config._resources_per_worker_not_none
        return free_resources() | {f"worker {n}": each for n in range(self._running_workers)}
