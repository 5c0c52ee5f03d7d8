"""One of the two hosts in `benchmarks.speed`. Rank 0 prints the results as JSON."""

import json
import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.nn.parallel import DistributedDataParallel

import gsbp_ray
from gsbp_ray.spec.recipe import OptimizerSpec
from gsbp_ray.training.parallel import make_optimizer
from gsbp_ray.workloads.models.architecture import Architecture
from harness.hosts import bytes_on_the_link, shape_own_link

BATCH, CLASSES, RATIO = 32, 10, 100
CONTENDERS = ("none", "gsbp", "gsbp hook", "dense", "fp16", "powersgd")


class Contender:
    def __init__(self, name: str, model_name: str, size: int, precision: str) -> None:
        torch.manual_seed(0)
        self.model = Architecture(model_name).build(CLASSES)
        self.model.to(memory_format=torch.channels_last)
        self._size, self._bf16 = size, precision == "bf16"
        self._module: nn.Module = self.model
        self._optimizer = make_optimizer(OptimizerSpec(lr=0.001), self.model)
        self.exchange: gsbp_ray.CompressedOptimizer | gsbp_ray.HookHandle | None = None
        if name == "gsbp":
            self._optimizer = gsbp_ray.CompressedOptimizer(
                self._optimizer, self.model, ratio=RATIO, shared_momentum=False
            )
            self.exchange = self._optimizer
        elif name != "none":
            self._module = self._with_ddp(name)

    def step(self) -> None:
        images = torch.randn(BATCH, self._size, self._size, 3).permute(0, 3, 1, 2)
        self._optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=self._bf16):
            logits = self._module(images)
        nn.functional.cross_entropy(logits.float(), torch.randint(CLASSES, (BATCH,))).backward()
        self._optimizer.step()

    def _with_ddp(self, name: str) -> DistributedDataParallel:
        # On gloo, PowerSGD's chained calls keep their order only within one bucket.
        buckets = {"bucket_cap_mb": 1024} if name == "powersgd" else {}
        ddp = DistributedDataParallel(
            self.model, forward_sync_buffers=False, gradient_as_bucket_view=True, **buckets
        )
        if name == "fp16":
            ddp.register_comm_hook(None, default_hooks.fp16_compress_hook)
        elif name == "powersgd":
            # Rank 1 is its fastest setting, whatever that does to accuracy.
            state = powerSGD_hook.PowerSGDState(None, 1, start_powerSGD_iter=2)
            ddp.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        elif name == "gsbp hook":
            self.exchange = gsbp_ray.register_ddp_hook(ddp, ratio=RATIO, restraint=False)
        return ddp


def measure(action: Callable[[], object]) -> tuple[float, float]:
    """Milliseconds until both hosts are done, and the bytes that each sent."""
    dist.barrier()
    counted, started = bytes_on_the_link(), time.perf_counter()
    action()
    dist.barrier()
    return 1000 * (time.perf_counter() - started), (bytes_on_the_link() - counted) / 2


def compare(contenders: dict[str, Contender], rounds: int) -> dict[str, dict[str, float]]:
    """Each round steps every contender once, so that a slow moment of the machine hits them all."""
    gsbp = contenders["gsbp"].exchange
    assert gsbp is not None
    reported = gsbp.stats().bytes_sent
    taken = [{name: measure(c.step) for name, c in contenders.items()} for _ in range(rounds)]

    # Post-local SGD is a step alone, and torch's averager once in RATIO steps.
    averager = PeriodicModelAverager(period=RATIO)
    ms, sent = measure(lambda: averager.average_parameters(contenders["none"].model.parameters()))
    for row in taken:
        row["post-local"] = row["none"][0] + ms / RATIO, sent / RATIO

    results = {
        name: {
            "ms": round(statistics.median(row[name][0] for row in taken), 1),
            "over_gsbp": round(statistics.median(r[name][0] / r["gsbp"][0] for r in taken), 3),
            "bytes": round(statistics.mean(row[name][1] for row in taken)),
        }
        for name in taken[0]
    }
    results["gsbp"]["reported_bytes"] = (gsbp.stats().bytes_sent - reported) // rounds
    return results


def main() -> None:
    model_name, size, precision, links = sys.argv[1:]
    dist.init_process_group("gloo")
    contenders = {name: Contender(name, model_name, int(size), precision) for name in CONTENDERS}
    torch.manual_seed(dist.get_rank())
    for contender in contenders.values():
        for _ in range(4):  # past DDP's regrouping, PowerSGD's dense start and gsbp's first step
            contender.step()
    results = {}
    for link, rounds in json.loads(links).items():
        shape_own_link(None if link == "unshaped" else link)
        results[link] = compare(contenders, rounds)
    print(json.dumps(results))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
