"""Whether a cluster has room for an attempt's workers, and the request to its autoscaler if not."""

import ray
from ray.util.placement_group import PlacementGroup

from gsbp_ray.cluster.nodes import free_resources, node_resources
from gsbp_ray.spec.job import ClusterSpec, spell_resources, total_of

_ANSWER_S = 1


class Capacity:
    def __init__(self, cluster: ClusterSpec) -> None:
        self._cluster = cluster
        self._demand: PlacementGroup | None = None
        self._fragmentation: str | None = None

    def shortfall(self) -> str | None:
        return self._cluster.shortfall(node_resources())

    def ask(self) -> str | None:
        """None if the workers can start now. Otherwise why not, and the request stays open."""
        cluster, nodes = self._cluster, node_resources()
        if self._demand and ray.util.placement_group_table(self._demand)["state"] == "CREATED":
            return None
        if self._fragmentation:  # Ray now counts the request itself among what is taken
            return self._fragmentation
        free, each = total_of(list(free_resources().values())), cluster.worker_resources(nodes)
        crowding = cluster.shortfall(nodes) or cluster.crowding(nodes, free, "other jobs")
        if (crowding or cluster.use_gpu) and not self._demand:
            # An autoscaler adds nodes for a pending placement group.
            self._demand = ray.util.placement_group([each] * cluster.fewest_workers)
        # Totals do not show whether what is free lies on the same card. Only Ray knows.
        if not crowding and cluster.use_gpu and self._demand and not self._demand.wait(_ANSWER_S):
            self._fragmentation = (
                f"each worker needs {spell_resources(each)} in one place, and other jobs leave "
                "only smaller parts"
            )
        return crowding or self._fragmentation

    def idle_gpus(self) -> str | None:
        return self._cluster.idle_gpus(list(free_resources().values()))

    def stop_asking(self) -> None:
        """Frees what was granted, for the workers' own placement group."""
        if self._demand:
            ray.util.remove_placement_group(self._demand)
            self._demand = self._fragmentation = None
