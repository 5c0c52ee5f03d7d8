"""Each framework with compression and with its stock DDP, between two hosts at 100 Mbit/s.

    python -m benchmarks.trainers FOLDER [FRAMEWORK...]

Needs root. FOLDER holds python-docs.txt, as for `benchmarks.language`.
"""

import json
import os
import statistics
import sys
import tempfile
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from benchmarks import arguments, machine
from benchmarks.language import adamw, draw_sequences, read_text, small_transformer
from harness.hosts import INTERFACE, Host, bytes_on_the_link, run_on, shape_own_link, two_hosts
from harness.ray_node import ADDRESS, TOKEN, ray_node
from harness.service import REPOSITORY, wait_until
from harness.train_workers import run_workers
from harness.trainers import FRAMEWORKS, train
from harness.trainers.recipe import Recipe

STEPS, BATCH = 300, 32
RUNS = {"stock DDP": None, "gsbp": {}}


def measure(rank: int, framework: str, data: str) -> dict[str, Any]:
    """On each of the two hosts."""
    torch.set_num_threads(1)
    shape_own_link("100mbit", burst_kb=32)
    text, splits = read_text(data)
    held_out = splits["test"]
    order = torch.Generator().manual_seed(1)
    rows, results = draw_sequences(text, 2 * STEPS * BATCH, order), {}
    for name, compression in RUNS.items():
        recipe = Recipe(
            small_transformer, adamw, rows, held_out[::2], compression, batch_size=BATCH
        )
        before = bytes_on_the_link()
        with tempfile.TemporaryDirectory() as folder:
            shown = train(framework, recipe, Path(folder))
        step_s = statistics.median(later - earlier for earlier, later in pairwise(shown.times))
        counted = bytes_on_the_link() - before
        results[name] = {"loss": shown.loss, "step_ms": 1000 * step_s, "counted_bytes": counted}
    return results


def on_ray(hosts: list[Host], data: str) -> dict[str, Any]:
    from gsbp_api.ray_jobs import RayJobs, RayUnavailableError

    first, second = hosts
    variables = {"PYTHONPATH": str(REPOSITORY), "GLOO_SOCKET_IFNAME": INTERFACE}

    def has_both_nodes() -> bool:
        try:
            return len(ray.nodes()) == 2
        except RayUnavailableError:
            return False

    with (
        first.entered(),
        ray_node(first, "--head") as head_folder,
        ray_node(second, f"--address={first.address}:6379", hidden=head_folder),
        tempfile.TemporaryDirectory() as folder,
    ):
        ray = RayJobs(ADDRESS, TOKEN["RAY_AUTH_TOKEN"], {"env_vars": variables})
        wait_until(has_both_nodes)
        from benchmarks.trainers import measure  # under a name that the workers can import

        return run_workers(ray, Path(folder, "run"), 2, measure, "ray_train", data, cpus=1)[0]


def main(data: str, *frameworks: str) -> None:
    for framework in frameworks or FRAMEWORKS:
        if machine.lacks("trainers", framework):
            with two_hosts() as hosts:
                if framework == "ray_train":
                    results = on_ray(hosts, data)
                else:
                    output = run_on(hosts, 1, "-m", "benchmarks.trainers", framework, data)
                    results = json.loads(output.splitlines()[-1])
            machine.add("trainers", framework, results)


if __name__ == "__main__":
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        print(json.dumps(measure(dist.get_rank(), *sys.argv[1:])))
    else:
        main(*arguments.data_and_names(__doc__, FRAMEWORKS))
