"""The codec against a memory copy, and training beside stock DDP, with only torch and Triton.

    python -m benchmarks.gpu [--rehearse]

Two ranks train over NCCL where there are two GPUs, and otherwise share one over gloo. A rehearsal
runs the same code at a tiny size on the CPU, in Triton's interpreter, and saves nothing.
"""

import os
import warnings
from argparse import ArgumentParser
from collections.abc import Callable
from functools import partial

import torch

from benchmarks import saved
from benchmarks.cost import codec
from benchmarks.gpu import tables
from benchmarks.gpu.training import WORKLOADS, Size, interpret_triton_kernels, train
from benchmarks.saved import Results
from harness.ranks import run_ranks

WORKERS = 4  # whose exchange the codec is timed for
RUNS = {"dense": None, "gsbp": {}, "gsbp, delay 1": {"delay": 1}}
# ResNet-18's widths, and a transformer of as many parameters.
FULL = Size(500, 64, [64, 64, 128, 128, 256, 256, 512, 512], layers=6, width=384, context=128)
TINY = Size(4, 2, [16, 32], layers=1, width=16, context=8)


def gpt2_sizes() -> list[int]:
    """GPT-2's 148 tensors, of 124 M values."""
    width = 768
    linear = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    layer = [width] * 4 + [size for n, m in linear for size in (n * m, m)]
    return [50257 * width, 1024 * width, *layer * 12, width, width]


def host_syncs(action: Callable[[], object], device: torch.device) -> int | None:
    """How often torch makes the host wait for the GPU in one call."""
    if device.type != "cuda":
        return None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        action()
        torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


def time_codec(sizes: list[int], device: torch.device, rounds: int) -> Results:
    weights = codec.random_weights(sizes, device)
    source, target = torch.cat(weights), torch.cat(weights)
    step = codec.codec_step(weights, WORKERS)
    contenders = {"copy": partial(target.copy_, source), "codec": step}
    times = codec.race(contenders, device, rounds)
    return {"values": sum(sizes), **times, "host_syncs": host_syncs(step, device)}


def measure(devices: list[str], models: dict[str, list[int]], size: Size, rounds: int) -> Results:
    device = torch.device(devices[0])
    results: Results = {"codec": {}, "training": {}}
    for name, sizes in models.items():
        results["codec"][name] = time_codec(sizes, device, rounds)
    backend = "nccl" if len(set(devices)) > 1 else "gloo"
    for name in WORKLOADS:
        for label, settings in RUNS.items():
            print(f"Training {name}: {label}", flush=True)
            ranks = run_ranks(2, train, name, settings, size, devices, backend=backend)
            results["training"][f"{name}/{label}"] = ranks[0]
    return results


def main(rehearse: bool) -> None:
    torch.manual_seed(0)
    if rehearse:
        os.environ["TRITON_INTERPRET"] = "1"
        interpret_triton_kernels()
        results = measure(["cpu", "cpu"], {"tiny": gpt2_sizes()[2:6] * 4}, TINY, rounds=2)
    elif torch.cuda.is_available():
        devices = ["cuda:0", f"cuda:{min(torch.cuda.device_count() - 1, 1)}"]
        models = {"ResNet-50": codec.resnet50_sizes(), "GPT-2": gpt2_sizes()}
        results = measure(devices, models, FULL, codec.ROUNDS)
        for trial, result in results.items():
            saved.add("gpu", trial, result, torch.cuda.get_device_name())
    else:
        print("Skipped: no GPU. `python -m benchmarks.gpu --rehearse` runs this code without one.")
        return
    for table in tables.codec, tables.training:
        print(saved.as_markdown(table(results)))


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    main(parser.parse_args().rehearse)
