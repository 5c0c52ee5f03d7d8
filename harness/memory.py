"""The resident memory of real training processes. Linux only."""

import ctypes
import gc
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import gsbp_ray
from harness.ranks import run_ranks

_MMAP_THRESHOLD = -3  # of glibc's `mallopt`


def resident(field, process="self"):
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


def settled():
    """What is in use now, from which the peak counts anew."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return resident("VmRSS")


def worker_bytes(parameters, workers, how, dtype, compresses=True):
    """Of the first worker of two nodes with AdamW: kept, a step's peak, and a validation's.

    `how` is "whole", "shard" or "share_state".
    """
    return run_ranks(2 * workers, _work, parameters, workers, how, dtype, compresses)[0]


def _work(rank, parameters, workers, how, dtype, compresses):
    ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, 2**16)  # so that what is freed is given back
    names = "node", "shard"
    mesh = how == "shard" and init_device_mesh("cpu", (2, workers), mesh_dim_names=names)["shard"]

    def train(size):
        torch.manual_seed(0)
        width, before = round((size / 32) ** 0.5), settled()
        model = nn.Sequential(*(nn.Linear(width, width, False, dtype=dtype) for _ in range(32)))
        for part in (*model, model) if mesh else ():
            fully_shard(part, mesh=mesh)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
        if compresses:
            together = {} if mesh else {"workers_per_replica": workers}
            optimizer = gsbp_ray.CompressedOptimizer(
                optimizer, model, share_state=how == "share_state", **together
            )
        torch.manual_seed(rank)
        for step in range(4):
            if step == 2:
                settled()
            optimizer.zero_grad()
            model(torch.randn(2, width, dtype=dtype)).sum().backward()
            optimizer.step()
        peak, kept = resident("VmHWM"), settled()
        if compresses:
            with optimizer.global_weights(), torch.no_grad():
                model(torch.randn(2, width, dtype=dtype))
        dist.barrier()
        return [count - before for count in (kept, peak, resident("VmHWM"))]

    train(10**5)  # for the code that is loaded
    return train(parameters)
