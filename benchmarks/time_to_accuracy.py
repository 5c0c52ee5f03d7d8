"""Time to dense's accuracy: ResNet-18 on a Ray cluster of two nodes at 1 Gbit/s. Needs root.

python -m benchmarks.time_to_accuracy PATH/TO/cifar10-jpeg
"""

import math
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks import arguments, machine
from benchmarks.rivals import with_method
from benchmarks.trials import cifar_recipe, evaluations, without_shared_momentum
from gsbp_ray.runs.storage import Storage
from gsbp_ray.spec.job import JobSpec
from harness.hosts import INTERFACE, shape_own_link, two_hosts
from harness.ray_node import ADDRESS, TOKEN, ray_node
from harness.service import ENDED, Service, serve, wait_until

SUITE = "time_to_accuracy"
METHODS = ("dense", "gsbp", "local-sgd", "fp16", "powersgd")
FIRST_STEPS, MOST_STEPS = 400, 1000
EVALUATE_EVERY, RATE, ALLOWANCE = 200, 0.05, 0.005


def target(results: dict[str, Any]) -> float:
    return results[f"dense/{FIRST_STEPS}"][-1]["accuracy"] - ALLOWANCE


def arrival(results: dict[str, Any], name: str) -> dict[str, Any] | None:
    """The run's first evaluation at the target."""
    return next((e for e in results[name] if e["accuracy"] >= target(results)), None)


def schedules(method: str) -> Iterator[int]:
    """The rate falls to zero over a run, so one that ends short starts again with more steps."""
    steps = FIRST_STEPS
    while steps <= MOST_STEPS:
        yield steps
        results, name = machine.load(SUITE), f"{method}/{steps}"
        if arrival(results, name):
            return
        points_short = 100 * (target(results) - results[name][-1]["accuracy"])
        steps += 50 * math.ceil(points_short / 2)


def recipe(data: str, method: str, steps: int) -> JobSpec:
    return (
        with_method(cifar_recipe(data), method, RATE)
        .changed("model", name="resnet18", small_stem=False)
        .changed("training", max_steps=steps, eval_every_steps=EVALUATE_EVERY, seed=1)
        .changed("cluster", workers=2, cpus_per_worker=1, network_interface=INTERFACE)
    )


@contextmanager
def two_nodes() -> Iterator[Service]:
    with two_hosts() as (first, second), tempfile.TemporaryDirectory() as home:
        for host in (first, second):
            with host.entered():
                shape_own_link("1gbit")
        with (
            first.entered(),
            ray_node(first, "--head"),
            serve(Path(home), "--ray-address", ADDRESS, **TOKEN) as service,
        ):
            wait_until(lambda: service.cpus() == 1)
            with ray_node(second, f"--address={first.address}:6379"):
                wait_until(lambda: service.cpus() == 2)
                yield service


def train(service: Service, spec: JobSpec) -> list[dict[str, Any]]:
    job_id = service.submit(without_shared_momentum(spec).model_dump(mode="json"))
    # Seldom: the service shares the workers' cores.
    while (job := service.job(job_id))["state"] not in ENDED:
        time.sleep(2)
    if job["state"] != "succeeded":
        raise RuntimeError(job["reason"])
    return evaluations(Storage(str(service.home / "runs")).folder(job_id), "elapsed_s")


def main(data: str) -> None:
    with two_nodes() as service:
        for method in METHODS:
            for steps in schedules(method):
                if machine.lacks(SUITE, name := f"{method}/{steps}"):
                    print(f"Training {name}", flush=True)
                    machine.add(SUITE, name, train(service, recipe(data, method, steps)))


if __name__ == "__main__":
    main(arguments.data_path(__doc__))
