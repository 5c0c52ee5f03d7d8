"""The memory that `gsbp` adds to a worker, by how a node's workers divide the model."""

from functools import partial
from pathlib import Path

import torch

from benchmarks.saved import Results, Rows
from harness.memory import worker_bytes

SIZES = 16 * 10**6, 160 * 10**6
TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
NODES = {
    "1 worker": (1, "whole"),
    "2 with `share_state`": (2, "share_state"),
    "2 shards": (2, "shard"),
    "4 shards": (4, "shard"),
}


def added(size: int, workers: int, how: str, dtype: torch.dtype, _: Path) -> dict[str, float]:
    """Both peaks count from that of a plain step."""
    kept, step, validation = worker_bytes(size, workers, how, dtype)
    plain_kept, plain_step, _ = worker_bytes(size, workers, how, dtype, compresses=False)
    return {"kept": (kept - plain_kept) / size, "peak": (max(step, validation) - plain_step) / size}


TRIALS = {
    f"{how}/{workers}/{name}/{size}": partial(added, size, workers, how, dtype)
    for size in SIZES
    for workers, how in NODES.values()
    for name, dtype in TYPES.items()
}


def table(results: Results) -> Rows:
    columns = [(name, size) for name in TYPES for size in SIZES]
    yield ["A node has", *(f"{name}, {size // 10**6} M" for name, size in columns)]
    for title, (workers, how) in NODES.items():
        trials = (results[f"{how}/{workers}/{name}/{size}"] for name, size in columns)
        yield [title, *(f"{trial['kept']:.1f} ({trial['peak']:.1f})" for trial in trials)]
