"""The memory that `gsbp` adds to training ResNet-50, over the model's fp32 size. Linux only.

It is the resident size of a real worker process with `gsbp`, less that of one without, so it
includes every allocator. A small model goes first in both, to leave out the code that is loaded.
"""

import ctypes
import gc
import os
import tempfile
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torchvision
from torch import nn

import gsbp_ray
from benchmarks.saved import Results, Rows
from gsbp_ray.compression.gsbp import data_check
from harness.memory import resident

WORKERS = 2
ALIKE, DIFFERENT = "drawn alike", "different on each replica"


def train(model: nn.Module, form: str) -> tuple[int, int]:
    """The resident bytes between steps, and at the peak of a step."""
    optimizer: torch.optim.Optimizer = torch.optim.SGD(model.parameters(), 0.001, 0.9)
    # Random images give the data check nothing to find, so it is told its answer.
    data_check.LEAST_CORRELATION = -1 if form == DIFFERENT else 1
    if form != "alone":
        optimizer = gsbp_ray.CompressedOptimizer(optimizer, model)
    for step in range(steps := 36 if form == DIFFERENT else 6):
        if step == steps - 3:
            gc.collect()
            ctypes.CDLL(None).malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")  # forget the peak so far
        optimizer.zero_grad(set_to_none=False)
        model(torch.randn(2, 3, 32, 32)).square().mean().backward()
        optimizer.step()
    ctypes.CDLL(None).malloc_trim(0)
    return resident("VmRSS"), resident("VmHWM")


def work(rank: int, folder: str, form: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=WORKERS)
    train(nn.Sequential(nn.Flatten(), nn.Linear(3072, 10)), DIFFERENT)
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    before = resident("VmRSS")
    sizes = train(torchvision.models.resnet50(), form)
    torch.save(torch.tensor(sizes) - before, f"{folder}/{rank}")
    dist.destroy_process_group()


def measure(form: str) -> torch.Tensor:
    # Large blocks go straight back to the system when freed, so that resident means in use.
    settings = {"MALLOC_MMAP_THRESHOLD_": "65536", "GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, settings):
        mp.spawn(work, (folder, form), WORKERS)
        return torch.load(f"{folder}/0")


def added(form: str, _: Path) -> list[float]:
    model_bytes = sum(p.nbytes for p in torchvision.models.resnet50().parameters())
    return ((measure(form) - measure("alone")) / model_bytes).tolist()


TRIALS = {form: partial(added, form) for form in (ALIKE, DIFFERENT)}


def table(results: Results) -> Rows:
    yield ["Data", "Kept", "At a step's peak"]
    for form, multiples in results.items():
        yield [form, *(f"{times:.2f}x" for times in multiples)]
