"""How a spec's cluster section becomes a Ray Train worker group."""

import os
import shlex
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import ray
from ray.train.v2.api.config import FailureConfig, RunConfig, ScalingConfig
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from gsbp_ray.cluster.driver.train_backend import BackendConfig, ScriptBackendConfig
from gsbp_ray.cluster.head import fork_client
from gsbp_ray.cluster.head.keeper import HEAD_FOLDER
from gsbp_ray.cluster.interruptions import Interruptions
from gsbp_ray.cluster.nodes import free_resources, node_resources
from gsbp_ray.cluster.ray_internals import ElasticPolicy, Trainer
from gsbp_ray.records.causes import Interruption
from gsbp_ray.runs.store.folder import RunFolder
from gsbp_ray.spec.job import ClusterSpec
from gsbp_ray.spec.script import ScriptSpec
from gsbp_ray.training.allocator import allocator_environment

# Starting Python and torch on a busy node takes this long, whatever an exchange may take.
SHORTEST_START_S = 60
# How often an elastic job that lacks workers looks for room.
RESIZE_INTERVAL_S = 15


def join_cluster(cluster: ClusterSpec, script: ScriptSpec | None = None) -> None:
    has_requirements = bool(script and script.requirements)
    interface = cluster.network_interface
    names = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
    runtime_env: dict[str, Any] = {"env_vars": dict.fromkeys(names, interface)} if interface else {}
    # CUDA does not survive a fork, and an import may already have started it.
    if (server := os.getenv(fork_client.FORK_SERVER)) and not (cluster.use_gpu or has_requirements):
        runtime_env["py_executable"] = shlex.join(
            [sys.executable, "-m", fork_client.__name__, server]
        )
    # A script's output comes through its folder, and Ray's would add only our own tracebacks.
    ray.init(address="auto", runtime_env=runtime_env or None, log_to_driver=not script)


def make_trainer(
    work: Callable[[dict[str, Any]], object],
    config: dict[str, Any],
    cluster: ClusterSpec,
    folder: RunFolder,
    name: str,
    interruptions: Interruptions | None = None,
    placement: str = "PACK",
    script_environment: dict[str, Any] | None = None,
) -> DataParallelTrainer:
    """`work` also gets `threads` in its config. Without `interruptions`, it is never resized.

    The workers of a script get `script_environment` from Ray, and no process group.
    """
    patience_s = round(max(cluster.timeout_s, SHORTEST_START_S))
    os.environ["RAY_CHDIR_TO_TRIAL_DIR"] = "0"  # or relative data paths would break
    os.environ.setdefault("RAY_TRAIN_HEALTH_CHECK_INTERVAL_S", "0.5")
    os.environ["RAY_TRAIN_WORKER_HEALTH_CHECK_TIMEOUT_S"] = str(patience_s)
    resources = cluster.worker_resources(node_resources())
    is_elastic = cluster.is_elastic and interruptions is not None
    fewest = cluster.fewest_workers
    backend_config: Any = BackendConfig(cluster.backend, patience_s, os.getenv(HEAD_FOLDER))
    environment = {} if cluster.use_gpu else {"env_vars": allocator_environment()}
    if script_environment is not None:
        backend_config, environment = ScriptBackendConfig(), script_environment
    trainer = Trainer(
        work,
        train_loop_config=config | {"threads": max(int(resources["CPU"]), 1)},
        backend_config=backend_config,
        scaling_config=ScalingConfig(
            num_workers=(fewest, cluster.workers) if is_elastic else fewest,
            elastic_resize_monitor_interval_s=RESIZE_INTERVAL_S,
            use_gpu=cluster.use_gpu,
            resources_per_worker=resources,
            placement_strategy=placement,
        ),
        # Ray annotates this with its first API's class, and swaps in this one when imported.
        run_config=RunConfig(  # type: ignore[arg-type]
            name=name,
            storage_path=f"{folder.path}/ray-train",
            storage_filesystem=folder.filesystem,
            worker_runtime_env=environment,
            # Every restart is the driver's: Ray would keep its own count, and one attempt's number.
            failure_config=FailureConfig(max_failures=0, max_preemption_failures=0),
        ),
    )
    if interruptions and is_elastic:
        resize = partial(interruptions.send, Interruption.RESIZE)
        trainer.scaling_policy = ElasticPolicy(trainer.scaling_config, resize, free_resources)
    return trainer
