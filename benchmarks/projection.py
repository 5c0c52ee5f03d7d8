"""The what-if projection against real jobs on two hosts. Needs root.

python -m benchmarks.projection
"""

import json
import os
import sys
import tempfile
from typing import Any

import torch
import torch.distributed as dist

from benchmarks import arguments, machine
from gsbp_ray.collective.torch_transport import TorchTransport
from gsbp_ray.runs.storage import Storage
from gsbp_ray.spec.job import JobSpec
from gsbp_ray.spec.records import Run
from gsbp_ray.training.allocator import allocator_environment
from gsbp_ray.training.loop import Trainer
from harness.hosts import run_on, shape_own_link, two_hosts

STEPS = 50
METHODS: dict[str, dict[str, Any]] = {
    "dense": {"method": "dense"},
    "powersgd": {"method": "powersgd"},
    "gsbp": {},
    "gsbp, delay 1": {"delay": 1},
    "gsbp, every 4": {"every": 4},
}
# By the round trip in ms: the rates in Mbit/s, where 0 is the link as it is.
LINKS = {0: (0, 1, 3), 20: (25, 100)}
_SLOWEST_FOR_DENSE = 25


def work(latency_ms: int) -> None:
    """Rank 0 prints each run's summary."""
    dist.init_process_group("gloo")
    results = {}
    for mbit in LINKS[latency_ms]:
        shape_own_link(f"{mbit}mbit" if mbit else None, burst_kb=32 if latency_ms else 2)
        for label, compression in METHODS.items():
            if 0 < mbit < _SLOWEST_FOR_DENSE and not label.startswith("gsbp"):
                continue
            training = {"max_steps": STEPS, "eval_every_steps": STEPS}
            run = Run(
                spec=JobSpec(data={"image_size": 32}, compression=compression, training=training)
            )
            with tempfile.TemporaryDirectory() as storage:
                folder = Storage(storage).create(run)  # each rank its own, and only rank 0 writes
                Trainer(run, folder, TorchTransport(), torch.device("cpu"), 0).train()
                if status := folder.read_status():
                    kept = status.summary.model_dump(
                        include={"steady", "bytes_sent", "dense_bytes"}
                    )
                    results[f"{label}/{mbit}/{latency_ms}"] = kept | {"steps": STEPS}
    print(json.dumps(results))
    dist.destroy_process_group()


def main() -> None:
    os.environ |= allocator_environment()  # as a job's workers have
    results = {}
    for latency_ms in LINKS:
        with two_hosts(latency_ms / 1000) as hosts:
            output = run_on(hosts, 1, "-m", "benchmarks.projection", str(latency_ms))
        results |= json.loads(output.splitlines()[-1])
    machine.save("projection", results, torch.device("cpu"))


if __name__ == "__main__":
    if "RANK" in os.environ:
        work(int(sys.argv[1]))
    else:
        arguments.parser(__doc__).parse_args()
        main()
