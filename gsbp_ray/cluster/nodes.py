"""The nodes that can take workers, and what they have. One that is being drained can take none."""

from typing import Any

import ray

from gsbp_ray.cluster.ray_internals import available_resources, draining_nodes


def usable_nodes() -> list[dict[str, Any]]:
    draining = draining_nodes()
    return [node for node in ray.nodes() if node["Alive"] and node["NodeID"] not in draining]


def node_resources() -> list[dict[str, float]]:
    return [node["Resources"] for node in usable_nodes()]


def free_resources() -> dict[str, dict[str, float]]:
    """By the node's id."""
    free = available_resources()
    return {node["NodeID"]: free.get(node["NodeID"], {}) for node in usable_nodes()}
