"""Runs a small check on each of some nodes."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from gsbp_ray.cluster.nodes import usable_nodes
from gsbp_ray.errors import SetupError
from gsbp_ray.runs.storage import Storage, unshared_storage
from gsbp_ray.spec.data_roots import locate
from gsbp_ray.spec.records import Run

Found = TypeVar("Found")


def on_nodes(nodes: list[dict[str, Any]], check: Callable[[], Found]) -> dict[str, Found]:
    """Each node's result, by its address. A node that dies meanwhile is left out."""
    task = ray.remote(num_cpus=0, max_retries=0)(lambda: check())
    pending = {
        node["NodeManagerAddress"]: task.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
        ).remote()
        for node in nodes
    }
    found = {}
    for address, result in pending.items():
        with suppress(ray.exceptions.NodeDiedError, ray.exceptions.TaskUnschedulableError):
            found[address] = ray.get(result)
    return found


def require_files(storage: str, run_id: str, run: Run) -> None:
    """The storage and the spec's paths. Workers would miss them later, and less clearly."""
    check, nodes = partial(_what_is_missing, storage, run_id, run), usable_nodes()
    needed = "GPU" if run.spec.cluster.use_gpu else "CPU"
    for_workers = [node for node in nodes if node["Resources"].get(needed)]
    for problem in on_nodes(for_workers, check).values() if len(nodes) > 1 else [check()]:
        if problem:
            raise SetupError(problem)


def _what_is_missing(storage: str, run_id: str, run: Run) -> str | None:
    if not Storage(storage).folder(run_id).files.exists("run.json"):
        return unshared_storage(storage, f"the node {ray.util.get_node_ip_address()}")
    try:
        for place, path in run.spec.paths().items():
            locate(".".join(place), path, run.data_roots)
    except SetupError as error:
        return str(error)
    return None
