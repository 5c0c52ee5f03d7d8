"""Runs many checks on the same ranks, since starting CUDA and NCCL takes longer than most do."""

import faulthandler
import os
import signal
import time
import traceback
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile

import torch.distributed as dist

from harness.ranks import outcomes, use_device
from tests.support.scripts import all_equal

LIMIT_S = 90  # of one check, which may have a dozen kernels to compile


def run_checks(backend, device_type, checks_by_ranks):
    """It fails at the end, with the names of the checks that have.

    A check takes the rank and its device, and returns a tensor that all ranks must hold alike.
    """
    failed = []
    for ranks, checks in checks_by_ranks.items():
        waiting = [(f"{name} on {ranks} ranks", check) for name, check in checks.items()]
        # A failure may leave a call unanswered or CUDA broken, so the rest get new ranks.
        while waiting:
            passed = _count_passing(ranks, backend, device_type, waiting)
            if passed < len(waiting):
                failed.append(waiting[passed][0])
                print(f"FAILED: {failed[-1]}", flush=True)
            waiting = waiting[passed + 1 :]
    assert not failed, "; ".join(failed)


def _count_passing(ranks, backend, device_type, checks):
    with NamedTemporaryFile() as file:
        marks = Path(file.name)
        try:
            outcomes(
                ranks, _in_turn, device_type, checks, marks, backend=backend, may_be_killed=True
            )
        except AssertionError as crash:
            print(crash, flush=True)
        return len(marks.read_text())


def _in_turn(rank, device_type, checks, marks):
    def of_all_ranks(own):
        dist.all_gather_object(values := [None] * dist.get_world_size(), own, on_host)
        return values

    processes = []
    try:
        device, on_host = use_device(device_type), dist.new_group(backend="gloo")
        processes = of_all_ranks(os.getpid())
        for passed, (name, check) in enumerate(checks, start=1):
            faulthandler.dump_traceback_later(LIMIT_S, exit=True)
            started = time.monotonic()
            assert all_equal(of_all_ranks(check(rank, device).detach().cpu())), "the ranks differ"
            if rank == 0:
                marks.write_text("." * passed)
                print(f"passed in {time.monotonic() - started:4.1f} s: {name}", flush=True)
            dist.barrier(on_host)  # or the next check might fail before this one is marked
    except Exception:
        print(f"On rank {rank}:\n{traceback.format_exc()}", flush=True)
        for process in set(processes) - {os.getpid()}:  # they may be waiting for this rank
            with suppress(ProcessLookupError):
                os.kill(process, signal.SIGKILL)
