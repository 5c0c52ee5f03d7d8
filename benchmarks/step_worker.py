"""One of the two hosts in `benchmarks.step`. Rank 0 prints the results as JSON."""

import json
import sys
import time
from typing import Any

import torch
import torch.distributed as dist
import torchvision
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import gsbp_ray
from benchmarks.transformer import VOCABULARY, Transformer
from gsbp_ray.compression.gsbp.data_check import WINDOW
from gsbp_ray.spec.decisions import RoundPlan
from harness.hosts import bytes_on_the_link, shape_own_link

IMAGE_SIZES = {"resnet18": 32, "resnet34": 32, "alexnet": 64}
IMAGES, CLASSES, SEQUENCES, CONTEXT = 32, 10, 4, 64
SEEDS, STRETCH, DENSE_STRETCH, RATE = (1, 2, 3), 8, 3, 0.0001


class Script:
    """As a user would write it: torch's optimizers at their defaults, and no allocator settings."""

    def __init__(self, name: str) -> None:
        self._size = IMAGE_SIZES.get(name)
        self.model: nn.Module
        self.optimizer: torch.optim.Optimizer
        if self._size:
            self.model = torchvision.models.get_model(name, num_classes=CLASSES)
            self.optimizer = torch.optim.SGD(self.model.parameters(), RATE, momentum=0.9)
        else:
            self.model = Transformer(layers=8, width=512, heads=8, context=CONTEXT)
            self.optimizer = torch.optim.AdamW(self.model.parameters(), RATE)

    def steps(self, count: int) -> None:
        for _ in range(count):
            self.optimizer.zero_grad()
            self._loss().backward()
            self.optimizer.step()

    def _loss(self) -> Tensor:
        if not self._size:
            return self.model(torch.randint(VOCABULARY, (SEQUENCES, CONTEXT + 1)))
        images = torch.randn(IMAGES, 3, self._size, self._size)
        return nn.functional.cross_entropy(self.model(images), torch.randint(CLASSES, (IMAGES,)))


def timed(script: Script, steps: int) -> dict[str, float]:
    """A step's milliseconds on the slower host, and the bytes that a host's interface sent."""
    counted, started = bytes_on_the_link(), time.perf_counter()
    script.steps(steps)
    seconds = torch.tensor(time.perf_counter() - started)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    sent = (bytes_on_the_link() - counted) // 2
    return {"ms": round(1000 * float(seconds) / steps, 1), "bytes": sent // steps}


def with_ddp(name: str) -> dict[str, float]:
    script = Script(name)
    script.model = DistributedDataParallel(script.model, gradient_as_bucket_view=True)
    timed(script, 2)  # DDP regroups its buckets
    return timed(script, DENSE_STRETCH)


def measure(name: str, rate: str, burst_kb: int, settings: dict[str, Any]) -> dict[str, Any]:
    """For each seed, whole rounds between two stretches with no exchange."""
    alone, runs = Script(name), []
    alone.steps(2)
    before_ms = timed(alone, STRETCH)["ms"]
    for seed in SEEDS:
        torch.manual_seed(2 * seed + dist.get_rank())
        ours = Script(name)
        shape_own_link(None)  # for the first broadcast, which would take long
        ours.optimizer = exchange = gsbp_ray.CompressedOptimizer(
            ours.optimizer, ours.model, seed=seed, **settings
        )
        shape_own_link(rate, burst_kb)
        ours.steps(WINDOW if settings else 2)  # past the first review, and the data's first check
        plan = RoundPlan.of(exchange.decisions()[-1])
        timed(ours, plan.every)  # so that a round is in flight, as one is at the end
        before, steps = exchange.stats(), -(-STRETCH // plan.every) * plan.every
        measured, after = timed(ours, steps), exchange.stats()
        exchange.drain()
        after_ms = timed(alone, STRETCH)["ms"]
        runs.append(
            measured
            | {
                "plan": str(plan),
                "none_ms": round((before_ms + after_ms) / 2, 1),
                "reported_bytes": (after.bytes_sent - before.bytes_sent) // steps,
                "codec_ms": round(1000 * (after.codec_seconds - before.codec_seconds) / steps, 1),
                "wait_ms": round(1000 * (after.wait_seconds - before.wait_seconds) / steps, 1),
            }
        )
        before_ms = after_ms
    return {"runs": runs} | ({} if settings else {"dense": with_ddp(name)})


def main() -> None:
    rate, burst_kb, settings, *models = sys.argv[1:]
    dist.init_process_group("gloo")
    print(json.dumps({m: measure(m, rate, int(burst_kb), json.loads(settings)) for m in models}))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
