"""The what-if projection against real jobs, between two hosts on a shaped link. Needs root.

python -m benchmarks.projection
"""

import argparse
import json
import tempfile
from collections import defaultdict
from itertools import product

import torch
import torch.distributed as dist

from benchmarks import arguments, machine
from benchmarks.trials import without_shared_momentum
from gsbp_ray.collective.transport import Transport
from gsbp_ray.runs.storage import Storage
from gsbp_ray.spec.job import JobSpec
from gsbp_ray.spec.records import Run, Summary
from gsbp_ray.training.loop import Trainer
from harness.hosts import run_on, shape_own_link, two_hosts

METHODS = ("dense", "fp16", "powersgd", "gsbp")
# Each model's steps, and its links in Mbit/s.
MODELS = {"resnet-mini": (60, (25, 100)), "resnet18": (10, (250, 1000, 2500))}
ROUNDS = 2  # the machine's own speed drifts by a fifth from one run to the next


def train(storage: str, model: str, method: str, steps: int) -> Summary | None:
    spec = JobSpec(
        model={"name": model, "small_stem": False},
        data={"image_size": 32},
        compression={"method": method, "ratio": 2 if method == "fp16" else 100},
        optimizer={"lr": 0.01},
        training={"max_steps": steps, "eval_every_steps": steps},
    )
    run = Run(spec=without_shared_momentum(spec))
    folder = Storage(storage).create(run)  # each rank its own, and only rank 0 writes
    Trainer(run, folder, Transport(), torch.device("cpu"), 0).train()
    return status.summary if (status := folder.read_status()) else None


def work(storage: str) -> None:
    """Rank 0 prints each run's summary, by model, method and link."""
    dist.init_process_group("gloo")
    results = defaultdict(list)
    for model, (steps, links) in MODELS.items():
        shape_own_link(None)
        train(storage, model, "gsbp", 3)  # a process's first steps are slow
        for method, mbit in product(METHODS * ROUNDS, (0, *links)):
            shape_own_link(f"{mbit}mbit" if mbit else None, burst_kb=max(mbit // 4, 32))
            if summary := train(storage, model, method, steps):
                kept = summary.model_dump(
                    include={"step_ms", "busy_ms", "bytes_sent", "dense_bytes"}
                )
                results[f"{model}/{method}/{mbit or 'unshaped'}"].append(kept | {"steps": steps})
    print(json.dumps(results))
    dist.destroy_process_group()


def main() -> None:
    with two_hosts() as hosts, tempfile.TemporaryDirectory() as storage:
        output = run_on(hosts, 1, "-m", "benchmarks.projection", "--work-in", storage)
    machine.save("projection", json.loads(output.splitlines()[-1]), torch.device("cpu"))


if __name__ == "__main__":
    command = arguments.parser(__doc__)
    command.add_argument("--work-in", help=argparse.SUPPRESS)  # how main starts each host
    storage = command.parse_args().work_in
    work(storage) if storage else main()
