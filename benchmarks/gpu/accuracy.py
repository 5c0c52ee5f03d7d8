"""ResNet-18 on CIFAR-10: four replicas at 100x, against one dense process with the same batches."""

import json
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from benchmarks.gpu import results
from benchmarks.gpu.cifar10 import Images, augmented_batches, read_split
from benchmarks.gpu.resnet import resnet18
from gsbp_ray import CompressedOptimizer
from harness.ranks import run_ranks, use_device

REPLICAS, WARM_UP = 4, 0.15
# Dense training must have worked, and `gsbp` may end so far under it, since there is one seed.
LEAST_ACCURACY, LARGEST_GAP = 0.85, 0.01


class Size(NamedTuple):
    width: int
    epochs: int
    batch: int  # of all replicas together
    rate: float


FULL, TINY = Size(64, 16, 512, 0.2), Size(4, 4, 32, 0.03)


def train(training: Images, test: Images, size: Size, is_replica: bool) -> dict[str, float]:
    torch.manual_seed(0)
    model = resnet18(int(training.labels.max()) + 1, size.width)
    model.to(training.pixels.device, memory_format=torch.channels_last)
    sgd = torch.optim.SGD(model.parameters(), size.rate, 0.9, weight_decay=5e-4, nesterov=True)
    compressed = CompressedOptimizer(sgd, model, join="") if is_replica else None
    optimizer, steps = compressed or sgd, size.epochs * (len(training.labels) // size.batch)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / WARM_UP, (steps - step) / (1 - WARM_UP)) / steps
    )
    for batch in augmented_batches(training, size.batch, size.epochs):
        own = Images(*(t.chunk(REPLICAS)[dist.get_rank()] for t in batch)) if is_replica else batch
        optimizer.zero_grad()
        cross_entropy(_logits(model, own), own.labels).backward()
        optimizer.step()
        schedule.step()
    with compressed.global_weights(exact=True) if compressed else nullcontext(), torch.no_grad():
        parts = map(Images, *(tensor.split(size.batch) for tensor in test))
        logits = torch.cat([_logits(model.eval(), part) for part in parts])
    return {
        "replicas": REPLICAS if is_replica else 1,
        "ratio": round(compressed.stats().compression_ratio, 1) if compressed else 1,
        "accuracy": int((logits.argmax(1) == test.labels).sum()) / len(logits),
        "loss": round(float(cross_entropy(logits, test.labels)), 4),
    }


def train_both(rank: int, device_type: str, folder: Path) -> dict[str, Any]:
    device, size = use_device(device_type), FULL if device_type == "cuda" else TINY
    splits = [read_split(folder / split, device) for split in ("train", "test")]
    trials = {"gsbp": train(*splits, size, is_replica=True)}
    dist.barrier()  # only then may the others end
    return {"dense": train(*splits, size, is_replica=False)} | trials if rank == 0 else trials


def main(device_type: str, folder: str) -> None:
    # Over gloo, since an NCCL rank that waits takes a shared card's time from the others.
    trials = run_ranks(REPLICAS, train_both, device_type, Path(folder))[0]
    print(json.dumps(trials))
    if device_type == "cuda":
        results.save("gpu_accuracy", trials)
    dense, gsbp = (trials[method]["accuracy"] for method in ("dense", "gsbp"))
    assert dense >= LEAST_ACCURACY, f"dense training reaches only {dense:.1%}"
    assert gsbp >= dense - LARGEST_GAP, f"gsbp reaches {gsbp:.1%}, and dense training {dense:.1%}"
    assert trials["gsbp"]["ratio"] >= 100, f"the ratio is only {trials['gsbp']['ratio']}"


def _logits(model: nn.Module, images: Images) -> Tensor:
    with torch.autocast(images.pixels.device.type, torch.bfloat16):
        return model(images.inputs()).float()
