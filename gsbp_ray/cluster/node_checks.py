"""Runs a small check on each of some nodes."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from gsbp_ray.cluster.failures import explain
from gsbp_ray.cluster.nodes import usable_nodes
from gsbp_ray.cluster.on_worker import OnWorker
from gsbp_ray.errors import SetupError
from gsbp_ray.records.data_report import DataReport
from gsbp_ray.records.run import Run
from gsbp_ray.records.split_record import EarlierData
from gsbp_ray.runs.recording.log_capture import log_to_stderr
from gsbp_ray.runs.storage import Storage, unshared_storage
from gsbp_ray.runs.store.folder import RunFolder
from gsbp_ray.runs.store.outage import Outage
from gsbp_ray.spec.data_roots import locate

Found = TypeVar("Found")


def on_nodes(
    nodes: list[dict[str, Any]], check: Callable[[], Found], **options: Any
) -> dict[str, Found]:
    """Each node's result, by its address. A node that dies meanwhile is left out."""
    task = ray.remote(num_cpus=0, max_retries=0, **options)(lambda: check())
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
    for problem in (
        on_nodes(nodes_for_workers(run), check).values() if len(nodes) > 1 else [check()]
    ):
        if problem:
            raise SetupError(problem)


def open_shared_folder(storage: str, run_id: str, run: Run) -> RunFolder:
    """On a worker. A node that has joined since the driver's check may not have the storage."""
    folder = Storage(storage).folder(run_id)
    if not Outage("read the run", run.spec.cluster.storage_timeout_s).retry(folder.read_run):
        raise SetupError(unshared_storage(storage))
    return folder


def inspect_data(run: Run, earlier: EarlierData | None) -> DataReport | None:
    """On one node, in a process that then ends. A user's own code is left to the workers."""
    if not run.spec.data.path or ("data", "name") in run.spec.own_code():
        return None
    check = partial(_inspect, run, earlier)
    for found in on_nodes(nodes_for_workers(run)[:1], check, max_calls=1).values():
        if isinstance(found, str):
            raise SetupError(found)
        return found
    return None


def nodes_for_workers(run: Run) -> list[dict[str, Any]]:
    needed = "GPU" if run.spec.cluster.use_gpu else "CPU"
    return [node for node in usable_nodes() if node["Resources"].get(needed)]


def _inspect(run: Run, earlier: EarlierData | None) -> DataReport | str:
    log_to_stderr()
    try:
        check_data = OnWorker("gsbp_ray.training.inspection", "check_data")
        return check_data(run.spec, run.data_roots, earlier)
    except Exception as error:
        return explain(error, "in the check of the data")


def _what_is_missing(storage: str, run_id: str, run: Run) -> str | None:
    if not Storage(storage).folder(run_id).files.exists("run.json"):
        return unshared_storage(storage, f"the node {ray.util.get_node_ip_address()}")
    try:
        for place, path in run.spec.paths().items():
            locate(".".join(place), path, run.data_roots)
    except SetupError as error:
        return str(error)
    return None
