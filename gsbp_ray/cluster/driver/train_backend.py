"""What Ray Train does before it starts a job's workers, and before it ends them.

It follows Ray's torch backend, whose own class would load torch in the driver and the controller.
"""

import logging
import secrets
from dataclasses import dataclass
from typing import Any

import ray
import ray.train
from ray.train.backend import Backend

from gsbp_ray.cluster.on_worker import OnWorker
from gsbp_ray.cluster.worker.rank_variables import free_address, set_master_variables

logger = logging.getLogger(__name__)

LEAVING_LIMIT_S = 10
_PROCESS_GROUP = "gsbp_ray.cluster.worker.process_group"


class _ScriptBackend(Backend):
    """A script joins its process group by itself."""

    share_cuda_visible_devices = True  # NCCL must see the GPUs of the node's other workers

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        master = worker_group.execute_single(
            0, OnWorker("gsbp_ray.cluster.worker.script", "listen")
        )
        worker_group.execute(set_master_variables, *master)

    def on_shutdown(self, worker_group: Any, backend_config: Any) -> None:
        # After another rank's fault, rank 0 is killed while it still waits for that rank.
        flush = OnWorker("gsbp_ray.runs.recording.recorder", "flush_recorders")
        ray.wait([worker_group.execute_single_async(0, flush)], timeout=LEAVING_LIMIT_S)


class _Backend(_ScriptBackend):
    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        # Apart from joining, so that a slow import does not count against the others' timeout.
        worker_group.execute(OnWorker(_PROCESS_GROUP, "set_rank_variables"))
        if backend_config.meeting_folder is None:
            master = worker_group.execute_single(0, free_address)
            worker_group.execute(set_master_variables, *master)
            meeting_place = "env://"
        else:
            meeting_place = f"file://{backend_config.meeting_folder}/store-{secrets.token_hex(8)}"
        settings = backend_config.backend, meeting_place, backend_config.timeout_s
        worker_group.execute(OnWorker(_PROCESS_GROUP, "join"), *settings)

    def on_shutdown(self, worker_group: Any, backend_config: Any) -> None:
        super().on_shutdown(worker_group, backend_config)
        leaving = worker_group.execute_async(OnWorker(_PROCESS_GROUP, "leave"))
        try:
            ray.get(leaving, timeout=LEAVING_LIMIT_S)
        except ray.exceptions.GetTimeoutError:
            logger.warning("A worker did not leave its process group in %d s.", LEAVING_LIMIT_S)


class ScriptBackendConfig(ray.train.BackendConfig):
    @property
    def backend_cls(self) -> type[_ScriptBackend]:
        return _ScriptBackend


@dataclass
class BackendConfig(ray.train.BackendConfig):
    backend: str
    timeout_s: int
    # On an embedded head, workers find each other through a file here. torch's TCP store would
    # listen on all interfaces, and ask the DNS for the name of its peer.
    meeting_folder: str | None

    @property
    def backend_cls(self) -> type[_Backend]:
        return _Backend

    @property
    def train_func_context(self) -> OnWorker:
        """Makes the worker's GPU the current device of the thread that trains."""
        return OnWorker("ray.train.torch.config", "TorchConfigContextManager")
