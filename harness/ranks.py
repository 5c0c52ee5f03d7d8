"""Runs a function in several real processes, joined in a torch process group."""

import multiprocessing
import os
import pickle
import signal
import socket
import tempfile
import traceback
from contextlib import suppress
from datetime import timedelta

import torch
import torch.distributed as dist

DEADLINE_S = 240
KILLED = "killed"

# Ranks fork from a clean process that has loaded torch once, which makes each start in moments.
forkserver = multiprocessing.get_context("forkserver")
_PRELOADED = (
    "harness.one_thread",
    "torch._dynamo",
    "gsbp_ray.compression.frontends.optimizer",
    "gsbp_ray.compression.frontends.ddp_hook",
    "gsbp_ray.compression.gsbp.kernels.cpu",
    "gsbp_ray.compression.replica.checksums_cpu",
    "gsbp_ray.training.loop",
    "gsbp_ray.exchange.hub.server.port",
)


def preload(*modules):
    """Ranks start with these imported too, if no rank has run yet."""
    forkserver.set_forkserver_preload([*_PRELOADED, *modules, "harness.frozen_heap"])


preload()


def run_ranks(world_size, function, *arguments, backend="gloo", **keywords):
    """Each rank's result of `function(rank, ...)`. An error on any rank is raised here."""
    results = outcomes(world_size, function, *arguments, backend=backend, **keywords)
    for result in results:
        if isinstance(result, BaseException):
            others = (other for other in results if other is not result)
            raise result from next((o for o in others if isinstance(o, BaseException)), None)
    return results


def outcomes(
    world_size,
    function,
    *arguments,
    backend="gloo",
    deadline_s=DEADLINE_S,
    may_be_killed=False,
    **keywords,
):
    """Each rank's result, the error that it raised, or `KILLED`. A hang fails the test."""
    codes = (0, -signal.SIGKILL) if may_be_killed else (0,)
    with tempfile.TemporaryDirectory() as folder:
        call = function, arguments, keywords, deadline_s
        processes = [
            forkserver.Process(target=_main, args=(rank, world_size, backend, folder, call))
            for rank in range(world_size)
        ]
        try:
            for process in processes:
                process.start()
            for rank, process in enumerate(processes):
                process.join(deadline_s)
                assert process.exitcode in codes, f"rank {rank} hung or crashed: {process.exitcode}"
        finally:
            for process in processes:
                process.kill()
        return [KILLED if p.exitcode else _load(f"{folder}/{r}") for r, p in enumerate(processes)]


def use_device(device_type):
    """This rank's device, which becomes the current one. Ranks share cards only if they must."""
    if device_type == "cpu":
        return torch.device("cpu")
    device = torch.device("cuda", dist.get_rank() % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def _load(path):
    with open(path, "rb") as file:
        return pickle.load(file)


def _main(rank, world_size, backend, folder, call):
    function, arguments, keywords, deadline_s = call
    os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = socket.if_indextoname(1)
    torch.set_num_threads(1)
    # Where ranks outnumber cores, a gloo thread that interrupts its own rank spins on a lock.
    with suppress(OSError):  # a sandbox may have only one policy
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    if backend == "nccl" and world_size > torch.cuda.device_count():
        # NCCL refuses two ranks of one host on a card, so each poses as a host, and uses sockets.
        os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_IB_DISABLE="1")
    store = f"file://{folder}/store"
    dist.init_process_group(backend, store, timedelta(seconds=deadline_s), world_size, rank)
    if backend == "gloo":
        dist.barrier()  # all are connected before any can end
    try:
        result = function(rank, *arguments, **keywords)
    except BaseException as error:
        error.add_note(f"On rank {rank}:\n{traceback.format_exc()}")
        result = error
    with open(f"{folder}/{rank}", "wb") as file:
        pickle.dump(result, file)
    os._exit(0)
