"""The step of SmolLM2's fine-tuning at 100 Mbit/s, over one with no exchange. Needs root.

    python -m benchmarks.chat_step FOLDER

FOLDER holds gsm8k-train.jsonl. Each of two hosts runs this module again, as a job's worker.
"""

import json
import os
import time
from typing import Any

import torch
import torch.distributed as dist

from benchmarks import arguments, machine
from benchmarks.chat import MODELS, spec_of
from benchmarks.machine import Results, Rows
from gsbp_ray.collective.torch_transport import TorchTransport
from gsbp_ray.spec.job import JobSpec
from gsbp_ray.training.allocator import allocator_environment
from gsbp_ray.training.batches import Sampler
from gsbp_ray.training.optimizers import make_optimizer
from gsbp_ray.training.parallel import Parallel, parallelize
from gsbp_ray.training.precision import uses_bf16
from gsbp_ray.training.step import take_step
from gsbp_ray.workloads.tasks import open_task
from harness.hosts import run_on, shape_own_link, two_hosts

WARM_UP, STEPS = 2, 8
ALONE = "No exchange"
VARIANTS: dict[str, dict[str, Any]] = {ALONE: {}, "100x": {}, "100x, delay 1": {"delay": 1}}


def step_ms(spec: JobSpec, exchanges: bool) -> float:
    """On the slower host. Every variant takes the same batches."""
    task = open_task(spec, device := torch.device("cpu"))
    torch.manual_seed(1)
    model = task.build_model()
    if exchanges:
        parallel = parallelize(spec, model, TorchTransport())
    else:
        plain = make_optimizer(spec.optimizer, model)
        parallel = Parallel(model, model, plain, plain, [1] * len(plain.param_groups), None)
    orders = Sampler.of(spec, len(task.data.train), dist.get_rank(), 2).steps(0, WARM_UP + STEPS)
    for step, (positions, _) in enumerate(orders):
        if step == WARM_UP:
            dist.barrier()
            started = time.perf_counter()
        parts = [(task.training_batch(positions), 1.0)]
        take_step(task, parallel, parts, spec.optimizer.lr, uses_bf16("auto", device))
    seconds = torch.tensor(time.perf_counter() - started)
    if exchanges:
        parallel.exchange.drain()
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return round(1000 * float(seconds) / STEPS)


def work(folder: str, trained: str) -> None:
    dist.init_process_group("gloo")
    shape_own_link("100mbit", burst_kb=32)
    spec = spec_of(folder, trained)
    times = {
        name: step_ms(JobSpec(**spec, compression=settings), name != ALONE)
        for name, settings in VARIANTS.items()
    }
    print(json.dumps(times))
    dist.destroy_process_group()


def table(results: Results) -> Rows:
    yield ["Trained", *VARIANTS]
    for trained, times in results.items():
        others = (f"{ms / times[ALONE]:.2f}x" for name, ms in times.items() if name != ALONE)
        yield [trained, f"{times[ALONE] / 1000:.1f} s", *others]


def main(folder: str, *names: str) -> None:
    if "RANK" in os.environ:
        return work(folder, *names)
    open_task(JobSpec(**spec_of(folder, "LoRA")), torch.device("cpu")).build_model()  # downloads
    os.environ.update(allocator_environment(), HF_HUB_OFFLINE="1")  # the first as jobs have it
    for trained in names or MODELS:
        if machine.lacks("chat_step", trained):
            with two_hosts() as hosts:
                output = run_on(hosts, 1, "-m", "benchmarks.chat_step", folder, trained)
            machine.add("chat_step", trained, json.loads(output.splitlines()[-1]))
    return None


if __name__ == "__main__":
    main(*arguments.data_and_names(__doc__, list(MODELS)))
