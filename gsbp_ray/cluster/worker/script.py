"""What each Ray Train worker of a script's job runs: the script, as torchrun would start it."""

import json
import logging
import os
import socket
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import ray
import ray.train

from gsbp_ray.cluster.failures import on_a_worker
from gsbp_ray.cluster.interruptions import Interruptions
from gsbp_ray.cluster.node_checks import open_shared_folder
from gsbp_ray.cluster.worker.rank_variables import listen_on_this_node, rank_variables
from gsbp_ray.cluster.worker.script_process import ScriptProcess
from gsbp_ray.exchange.hub.client.visits import end_run
from gsbp_ray.records.causes import Interruption
from gsbp_ray.records.reports import RunningScript, ScriptRecord
from gsbp_ray.records.run import Run
from gsbp_ray.runs.launch import Launch
from gsbp_ray.runs.periodic import periodically
from gsbp_ray.runs.recording.log_capture import log_to
from gsbp_ray.runs.recording.script_output import ScriptOutput
from gsbp_ray.runs.recording.script_recorder import ScriptRecorder
from gsbp_ray.script.job import BACKEND, CHECKPOINT_DIR, SEED, Notes, ScriptJob
from gsbp_ray.spec.data_roots import locate
from gsbp_ray.spec.decisions import AUTO, RoundPlan
from gsbp_ray.spec.job import ClusterSpec
from gsbp_ray.spec.sites import Address

logger = logging.getLogger(__name__)

_STORE_EVERY_S = 0.3

_listener: socket.socket | None = None
_stores: list[Any] = []


def listen() -> tuple[str, int]:
    """On rank 0, for the store through which the script's ranks meet."""
    global _listener
    _listener = listen_on_this_node()
    return _listener.getsockname()[:2]


def train_worker(config: dict[str, Any]) -> Interruption:
    with on_a_worker():
        return _run_script(**config)


def _run_script(
    storage: str,
    run_id: str,
    run: Run,
    attempt: int,
    interruptions: Interruptions,
    threads: int,
    hub: Address | None,
) -> Interruption:
    folder = open_shared_folder(storage, run_id, run)
    spec, context = run.spec, ray.train.get_context()
    assert spec.script
    path, rank = locate("script.path", spec.script.path, run.data_roots), context.get_world_rank()
    (checkpoints := folder.script_folder()).mkdir(exist_ok=True)
    output = ScriptOutput(folder.files, attempt, rank, spec.script.env.values())
    given = {
        SEED: str(spec.training.seed),
        CHECKPOINT_DIR: str(checkpoints),
        BACKEND: spec.cluster.backend,
    }
    arguments = [_filled_in(argument, given) for argument in spec.script.args]
    with _logging_to(output), ExitStack() as stack:
        if rank == 0:
            logger.info(f"Starting {path}, with {CHECKPOINT_DIR}={checkpoints}")
        pipe = None if rank else stack.enter_context(_recording(Launch(folder, run), attempt))
        notes = stack.enter_context(tempfile.TemporaryDirectory())
        code = folder.hub().own_code(hub) if spec.sites else None
        variables = {
            **given,
            **({"GSBP_JOIN": code} if code else {}),
            **_job_of(run, pipe, notes).as_variables(),
            **_as_torchrun_sets(folder.id, attempt, spec.cluster.max_failures),
            **_visible_gpus(spec.cluster),
            "OMP_NUM_THREADS": str(threads),
            **spec.script.env,
        }
        script = stack.enter_context(
            ScriptProcess(path, arguments, variables, rank, spec.cluster.shares_gpus, output)
        )
        if _listener:  # beside the script's import of torch, and for as long as this worker lives
            _stores.append(_host_store(_listener))
        left = script.wait(stack.enter_context(interruptions.listening()))
        is_stop = left in (Interruption.STOP, Interruption.STOP_NOW) and not run.has_joined
        steps = Notes(notes).steps_at_leaving() or ({0: 0} if is_stop and rank == 0 else {})
        if code and steps and (is_stop or not left):
            end_run(code, steps, is_for_all=not run.has_joined)
        return left


@contextmanager
def _logging_to(output: ScriptOutput) -> Iterator[None]:
    log_to(output)
    try:
        with periodically(output.store, _STORE_EVERY_S):
            yield
    finally:
        output.store()


def _filled_in(argument: str, given: dict[str, str]) -> str:
    for name, value in given.items():
        argument = argument.replace(f"{{{name}}}", value)
    return argument


def _visible_gpus(cluster: ClusterSpec) -> dict[str, str]:
    """Where ranks share cards, LOCAL_RANK cannot name one, so each rank sees only its own."""
    if cluster.use_gpu and not cluster.shares_gpus:
        return {}
    return {"CUDA_VISIBLE_DEVICES": ",".join(map(str, ray.get_gpu_ids()))}


def _job_of(run: Run, pipe: str | None, notes: str) -> ScriptJob:
    spec = run.spec
    assert spec.script
    is_host = spec.sites and not run.has_joined
    settings = spec.compression.model_dump(exclude={"options", "share_state"}, exclude_none=True)
    if settings["ratio"] != AUTO:  # a fixed ratio's defaults would bind a script's own `auto`
        settings = {k: v for k, v in settings.items() if v != RoundPlan._field_defaults.get(k)}
    return ScriptJob(
        settings | spec.compression.options | {"seed": spec.training.seed},
        spec.script.overrule_compression,
        spec.training.log_every_steps,
        spec.script.score,
        pipe,
        takes_over=True,
        notes_folder=notes,
        for_joiners=spec.model_dump_json(exclude={"cluster": True, "script": {"env"}})
        if is_host
        else None,
    )


def _as_torchrun_sets(run_id: str, attempt: int, max_restarts: int) -> dict[str, str]:
    return rank_variables() | {
        "TORCHELASTIC_RUN_ID": run_id,
        "TORCHELASTIC_RESTART_COUNT": str(attempt),
        "TORCHELASTIC_MAX_RESTARTS": str(max_restarts),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }


def _host_store(listener: socket.socket) -> Any:
    """As torchrun's agent does. The script's own would listen on all interfaces."""
    from torch.distributed import TCPStore

    address, port = listener.getsockname()[:2]
    return TCPStore(
        address,
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
        use_libuv=False,  # which takes no open socket in torch 2.6
    )


@contextmanager
def _recording(launch: Launch, attempt: int) -> Iterator[str]:
    """Yields the path of a pipe, and records what the script writes there."""
    recorder = ScriptRecorder(launch, attempt)
    recorder.begin_script()
    with tempfile.TemporaryDirectory() as folder, recorder.recording():
        os.mkfifo(path := os.path.join(folder, "reports"))

        def read() -> None:
            for line in iter(lines.readline, b"\0\n"):
                try:
                    message = json.loads(line) if line.strip() else {}
                    if "script" in message:
                        recorder.note_settings(RunningScript(**message["script"]))
                    elif "step" in message:
                        recorder.add_record(ScriptRecord(**message))
                except Exception as error:  # the script must go on
                    logger.warning(f"A record of the script is left out: {error}")

        # Open for writing too, so that it does not end with the first of the script's processes.
        with open(os.open(path, os.O_RDWR), "rb") as lines:
            (reader := threading.Thread(target=read, daemon=True)).start()
            try:
                yield path
            finally:
                os.write(lines.fileno(), b"\n\0\n")
                reader.join()
