"""Whether a cluster has room for an attempt's workers, and the request to its autoscaler if not."""

import ray
from ray.util.placement_group import PlacementGroup

from gsbp_ray.cluster.nodes import free_resources, node_resources
from gsbp_ray.spec.job import ClusterSpec, total_of


class Room:
    def __init__(self, cluster: ClusterSpec) -> None:
        self._cluster = cluster
        self._demand: PlacementGroup | None = None

    def shortfall(self) -> str | None:
        return self._cluster.shortfall(node_resources())

    def ask(self) -> str | None:
        """None if the workers can start now. Otherwise why not, and the request stays open."""
        cluster, nodes = self._cluster, node_resources()
        if self._demand and ray.util.placement_group_table(self._demand)["state"] == "CREATED":
            return None
        free = total_of(list(free_resources().values()))
        crowding = cluster.shortfall(nodes) or cluster.crowding(nodes, free, "other jobs")
        if crowding and not self._demand:
            # An autoscaler adds nodes for a pending placement group.
            bundles = [cluster.worker_resources(nodes)] * cluster.fewest_workers
            self._demand = ray.util.placement_group(bundles)
        return crowding

    def stop_asking(self) -> None:
        """Frees what was granted, for the workers' own placement group."""
        if self._demand:
            ray.util.remove_placement_group(self._demand)
            self._demand = None
