"""The whole codec for ResNet-50 against one torch SGD step, on one core.

It times the product's exchange as rank 0 of several, with the network replaced by a copy. Each
round runs every contender once, so that all see the same machine, and none finds the weights in
the cache.
"""

import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from itertools import count
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.saved import Results, Rows
from gsbp_ray import Setup
from gsbp_ray.compression.gsbp.method import Gsbp
from gsbp_ray.compression.replica.local_weights import LocalWeights
from gsbp_ray.compression.rounds.round import Round
from gsbp_ray.spec.decisions import RoundPlan
from gsbp_ray.spec.methods import GsbpOptions
from gsbp_ray.transport.channel import Channel
from harness.echo import EchoTransport

ROUNDS = 60


def resnet50_sizes() -> list[int]:
    """torchvision's 161 tensors, worked out here so that torch is the only requirement."""
    sizes, inputs = [3 * 64 * 49, 64, 64], 64
    for width, units in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for unit in range(units):
            layers = [(inputs, width), (9 * width, width), (width, 4 * width)]
            for fan_in, outputs in layers + [(inputs, 4 * width)] * (unit == 0):
                sizes += [fan_in * outputs, outputs, outputs]
            inputs = 4 * width
    return [*sizes, 2048 * 1000, 1000]


def random_weights(sizes: list[int], device: torch.device) -> list[Tensor]:
    # Gradients of one size everywhere scatter the draw evenly, which is the slowest case.
    weights = [torch.randn(size, device=device) for size in sizes]
    for tensor in weights:
        tensor.grad = torch.randn_like(tensor)
    return weights


def codec_step(weights: list[Tensor], workers: int) -> Callable[[], None]:
    echo, device = EchoTransport(workers), weights[0].device
    plan, options = RoundPlan(100), GsbpOptions()
    sgd = torch.optim.SGD(weights, momentum=0.9)
    setup = Setup(Channel(echo, device), [w.shape for w in weights], plan.ratio, 0, sgd)
    method, local, steps = Gsbp(setup, options, plan.ratio), LocalWeights(weights), count(2)
    link = echo.open_round_link(device)
    method.configure(plan)
    method.restart({index: w + 0.001 * torch.randn_like(w) for index, w in enumerate(weights)})

    def step() -> None:
        round_ = Round.blank(method.layout(plan, number := next(steps), 1), device, number)
        method.encode(round_, local, 0.001, is_edited=None)
        round_.start(link, setup.channel, method.reduce)
        method.land(round_, local)

    return step


def race(
    contenders: Mapping[str, Callable[[], object]], device: torch.device, rounds: int
) -> dict[str, float]:
    """Median times, and the median of the codec's over each other's within a round."""
    warm_up = rounds // 2
    times = [{n: timed(f, device) for n, f in contenders.items()} for _ in range(warm_up + rounds)]
    times = times[warm_up:]
    results = {f"{n}_ms": statistics.median(r[n] for r in times) for n in contenders}
    for name in filter("codec".__ne__, contenders):
        results[f"codec_over_{name}"] = statistics.median(r["codec"] / r[name] for r in times)
    return {name: round(value, 3) for name, value in results.items()}


def measure(workers: int, _: Path) -> dict[str, float]:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    weights = random_weights(resnet50_sizes(), device := torch.device("cpu"))
    sgd = torch.optim.SGD(weights, lr=0.001, momentum=0.9)
    return race({"sgd": sgd.step, "codec": codec_step(weights, workers)}, device, ROUNDS)


def timed(action: Callable[[], object], device: torch.device) -> float:
    wait = torch.get_device_module(device).synchronize
    wait()
    started = time.perf_counter()
    action()
    wait()
    return 1000 * (time.perf_counter() - started)


TRIALS = {str(workers): partial(measure, workers) for workers in (2, 4, 16)}


def table(results: Results) -> Rows:
    yield ["Replicas", "Codec, ms", "Over a step of SGD with momentum"]
    for workers, row in results.items():
        yield [workers, f"{row['codec_ms']:.1f}", f"{row['codec_over_sgd']:.2f}"]
