"""Trains a ResNet or a transformer on one rank of `benchmarks.gpu`, with nothing but torch."""

import math
import sysconfig
import time
from collections.abc import Callable
from contextlib import nullcontext
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import cross_entropy, interpolate
from torch.nn.parallel import DistributedDataParallel

import gsbp_ray
from benchmarks.gpu.resnet import resnet
from benchmarks.transformer import Transformer
from gsbp_ray.compression.gsbp import codec
from gsbp_ray.compression.replica import checksums, parameters

_CLASSES, _PIXELS, _NOISE = 100, 32, 4.0
_HELD_OUT_BATCHES = 8


class Size(NamedTuple):
    steps: int
    batch: int  # for one rank
    resnet_widths: list[int]
    layers: int
    width: int
    context: int


class Workload(NamedTuple):
    model: nn.Module
    optimizer: torch.optim.Optimizer
    loss: Callable[[nn.Module, torch.Generator, bool], Tensor]  # of a batch, held out or not


def interpret_triton_kernels() -> None:
    """Gives CPU tensors to the GPU's kernels, which needs TRITON_INTERPRET=1."""
    kernels = codec.kernels_for(torch.device("cuda"))
    codec.kernels_for = lambda device: kernels
    parameters.checksummer = import_module(f"{checksums.__name__}_cuda").checksummer


def images(size: Size, device: torch.device) -> Workload:
    """Each class is a smooth pattern, seen in a random place and under heavy noise."""
    model = resnet(size.resnet_widths, _CLASSES).to(device)
    patterns = interpolate(torch.randn(_CLASSES, 3, 8, 8), _PIXELS, mode="bilinear").to(device)

    def loss(module: nn.Module, generator: torch.Generator, held_out: bool) -> Tensor:
        draw: dict[str, Any] = {"generator": generator, "device": device}
        labels = torch.randint(_CLASSES, (size.batch,), **draw)
        shifts = torch.randint(_PIXELS, (size.batch, 1, 1, 1), **draw)
        columns = (torch.arange(_PIXELS, device=device) + shifts) % _PIXELS
        clean = patterns[labels].take_along_dim(columns, 3)
        return cross_entropy(module(clean / _NOISE + torch.randn(clean.shape, **draw)), labels)

    return Workload(model, torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=5e-4), loss)


def text(size: Size, device: torch.device) -> Workload:
    """The source of Python's standard library, of which every tenth file is held out."""
    model = Transformer(size.layers, size.width, heads=4, context=size.context).to(device)
    splits = bytearray(), bytearray()
    for index, path in enumerate(sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))):
        splits[index % 10 == 0].extend(path.read_bytes())
    sources = [torch.frombuffer(split, dtype=torch.uint8).to(device) for split in splits]
    window = torch.arange(size.context + 1, device=device)

    def loss(module: nn.Module, generator: torch.Generator, held_out: bool) -> Tensor:
        source, shape = sources[held_out], (size.batch, 1)
        starts = torch.randint(len(source) - len(window), shape, generator=generator, device=device)
        return module(source[starts + window].long())

    adamw = torch.optim.AdamW(model.parameters(), 0.002, (0.9, 0.98), weight_decay=0.1)
    return Workload(model, adamw, loss)


WORKLOADS = {"resnet": images, "transformer": text}


def train(
    rank: int, name: str, settings: dict[str, Any] | None, size: Size, devices: list[str]
) -> dict[str, Any]:
    """Without `settings`, it is stock DDP. The first fifth of the steps is not timed."""
    device = torch.device(devices[rank])
    if device.type == "cuda":
        torch.cuda.set_device(device)
    else:
        interpret_triton_kernels()
    torch.manual_seed(0)
    model, optimizer, loss = WORKLOADS[name](size, device)
    compressed = None
    if settings is None:
        module: nn.Module = DistributedDataParallel(model, gradient_as_bucket_view=True)
    else:
        module = model
        optimizer = compressed = gsbp_ray.CompressedOptimizer(optimizer, model, **settings)
    warm_up = math.ceil(size.steps / 5)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda step: min((step + 1) / warm_up, (size.steps - step) / (size.steps - warm_up)),
    )
    generator = torch.Generator(device).manual_seed(1 + rank)

    def timed_steps(count: int) -> float:
        started = time.perf_counter()
        for _ in range(count):
            optimizer.zero_grad()
            with torch.autocast(device.type, torch.bfloat16):
                value = loss(module, generator, False)
            value.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            schedule.step()
        torch.get_device_module(device).synchronize()
        return 1000 * (time.perf_counter() - started) / count

    timed_steps(warm_up)
    step_ms = timed_steps(size.steps - warm_up)
    generator.manual_seed(0)
    with compressed.global_weights() if compressed else nullcontext(), torch.no_grad():
        losses = [loss(model.eval(), generator, True) for _ in range(_HELD_OUT_BATCHES)]
    return {
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "backend": dist.get_backend(),
        "loss": float(torch.stack(losses).mean()),
        "step_ms": step_ms,
        "compression_ratio": compressed.stats().compression_ratio if compressed else 1.0,
    }
