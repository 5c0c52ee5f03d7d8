"""One of the two hosts in `benchmarks.overlap`. Rank 0 prints the results as JSON."""

import json
import statistics
import sys
import time

import torch
import torch.distributed as dist
from torch import Tensor, nn

import gsbp_ray
from benchmarks.speed import IMAGE_SIZES
from benchmarks.transformer import VOCABULARY, Transformer
from gsbp_ray.spec.recipe import OptimizerSpec
from gsbp_ray.training.parallel import make_optimizer
from harness.hosts import shape_own_link

IMAGES, CLASSES, SEQUENCES, CONTEXT = 32, 10, 4, 64
SETTLING_STEPS, ROUNDS, STRETCH = 14, 6, 5


class Workload:
    def __init__(self, name: str) -> None:
        self._size = IMAGE_SIZES.get(name)
        if self._size:
            from gsbp_ray.workloads.models.architecture import Architecture  # loads slowly

            self.model = Architecture(name).build(CLASSES).to(memory_format=torch.channels_last)
        else:
            self.model = Transformer(layers=8, width=512, heads=8, context=CONTEXT)
        recipe = OptimizerSpec(name="sgd" if self._size else "adamw", lr=0.0001)
        self.optimizer = make_optimizer(recipe, self.model)

    def steps(self, count: int) -> None:
        for _ in range(count):
            self.optimizer.zero_grad()
            self._loss().backward()
            self.optimizer.step()

    def _loss(self) -> Tensor:
        if not self._size:
            return self.model(torch.randint(VOCABULARY, (SEQUENCES, CONTEXT + 1)))
        images = torch.randn(IMAGES, self._size, self._size, 3).permute(0, 3, 1, 2)
        return nn.functional.cross_entropy(self.model(images), torch.randint(CLASSES, (IMAGES,)))


def time_a_stretch(workload: Workload) -> float:
    """Milliseconds a step on the slower host.

    The first step is not timed: the exchange that it lands had the other's stretch to finish in.
    """
    dist.barrier()
    workload.steps(1)
    started = time.perf_counter()
    workload.steps(STRETCH)
    seconds = torch.tensor(time.perf_counter() - started)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return 1000 * float(seconds) / STRETCH


def main() -> None:
    name, rate, burst_kb = sys.argv[1:]
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    alone, ours = Workload(name), Workload(name)
    ours.optimizer = exchange = gsbp_ray.CompressedOptimizer(
        ours.optimizer, ours.model, ratio="auto"
    )
    shape_own_link(rate, int(burst_kb))  # after the first broadcast, which would take long
    alone.steps(2)
    ours.steps(SETTLING_STEPS)
    before = exchange.stats()
    rounds = [(time_a_stretch(alone), time_a_stretch(ours)) for _ in range(ROUNDS)]
    exchange.drain()
    after, ratios = exchange.stats(), sorted(auto / none for none, auto in rounds)
    steps = after.steps - before.steps
    results = {
        "parameters": sum(parameter.numel() for parameter in ours.model.parameters()),
        "none_ms": round(statistics.median(none for none, _ in rounds), 1),
        "over_none": [round(ratio, 3) for ratio in ratios],
        "codec_ms": round(1000 * (after.codec_seconds - before.codec_seconds) / steps, 1),
        "wait_ms": round(1000 * (after.wait_seconds - before.wait_seconds) / steps, 1),
        "decisions": [entry for entry in exchange.decisions() if entry["step"] <= after.steps],
    }
    print(json.dumps(results))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
