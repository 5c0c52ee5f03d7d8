"""The ratio from 2 to 16 workers, on ResNet-18, against the kernel's own count. Needs root.

python -m benchmarks.replicas
"""

import psutil
import torch
import torch.distributed as dist

import gsbp_ray
from benchmarks import arguments, machine
from gsbp_ray.workloads.models.architecture import Architecture
from harness.hosts import two_hosts
from harness.ranks import run_ranks

WORKERS, STEPS = (2, 4, 8, 16), 10


def work(rank: int) -> dict[str, int]:
    """Bytes that a worker sends in a step. They do not depend on the gradients."""
    model = Architecture("resnet18").build(10)
    optimizer = gsbp_ray.CompressedOptimizer(torch.optim.SGD(model.parameters(), 0.1), model)
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)

    def totals_after(steps: int) -> torch.Tensor:
        for _ in range(steps):
            optimizer.step()
        dist.barrier()
        stats, counted = optimizer.stats(), psutil.net_io_counters(pernic=True)["lo"].bytes_sent
        dist.barrier()
        return torch.tensor([stats.bytes_sent, counted // stats.replicas, stats.dense_bytes])

    before = totals_after(1)  # the first step sends no block
    a_step = (totals_after(STEPS) - before) // STEPS
    return dict(zip(("reported", "counted", "dense"), a_step.tolist(), strict=True))


def main() -> None:
    with two_hosts() as (host, _), host.entered():  # its loopback carries nothing else
        for workers in WORKERS:
            if str(workers) not in machine.load("replicas"):
                machine.add("replicas", str(workers), run_ranks(workers, work)[0])


if __name__ == "__main__":
    arguments.parser(__doc__).parse_args()
    main()
