"""Classifiers and a detector as jobs, with the jobs' own loop over plain processes."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.quality.paired import by_seed, with_interval
from benchmarks.saved import Results, Rows
from gsbp_ray.spec.job import JobSpec
from gsbp_ray.spec.reading import load_spec
from harness.local_run import continue_locally, create_run
from harness.service import REPOSITORY

_DAY_S = 86_400


class Recipe(NamedTuple):
    spec: Callable[[Path], JobSpec]
    seeds: tuple[int, ...] = (1,)
    score: str = "accuracy"


def fashion_mnist(model: str, pixels: int, lr: float, steps: int, folder: Path) -> JobSpec:
    source = {"name": "fashion_mnist", "path": str(folder / "fashion-mnist")}
    return JobSpec(
        model={"name": model, "small_stem": False},
        data={**source, "image_size": pixels, "augment": ["flip"]},
        optimizer={"lr": lr},
        training={"max_steps": steps, "eval_every_steps": steps, "precision": "auto"},
    )


def shipped(job: str, data: str, folder: Path) -> JobSpec:
    spec = load_spec(REPOSITORY / "jobs" / job).changed("data", path=str(folder / data))
    return spec.changed("training", eval_every_steps=10**6)


RECIPES = {
    "ResNet-18": Recipe(partial(fashion_mnist, "resnet18", 32, 0.02, 937)),
    "MobileNetV2": Recipe(partial(fashion_mnist, "mobilenet_v2", 32, 0.05, 1874)),
    "InceptionV3": Recipe(partial(fashion_mnist, "inception_v3", 75, 0.02, 400)),
    "AlexNet": Recipe(partial(fashion_mnist, "alexnet", 64, 0.02, 700)),
    "resnet-mini": Recipe(partial(shipped, "cifar10-gsbp.yaml", "cifar10-jpeg"), (1, 2, 3)),
    "SSDlite": Recipe(partial(shipped, "bccd-ssdlite.yaml", "BCCD"), (0,), score="map"),
}


def train(recipe: Recipe, method: str, seed: int, folder: Path) -> Results:
    spec = recipe.spec(folder).changed("compression", method=method).changed("training", seed=seed)
    spec = spec.changed("cluster", timeout_s=_DAY_S, setup_timeout_s=_DAY_S)
    with tempfile.TemporaryDirectory() as storage:
        run = continue_locally(create_run(storage, **spec.model_dump()), deadline_s=_DAY_S)
        *_, last = run.metrics.read()
    return {"step": last.step, "compression_ratio": last.compression_ratio, **last.scores}


TRIALS = {
    f"{name}/{method}/{seed}": partial(train, recipe, method, seed)
    for name, recipe in RECIPES.items()
    for seed in recipe.seeds
    for method in ("dense", "gsbp")
}


def table(results: Results) -> Rows:
    yield ["Model", "Steps", "Dense, %", "`gsbp`, %", "Against dense, points"]
    for name, recipe in RECIPES.items():
        dense, ours = (
            [100 * run[recipe.score] for run in by_seed(results, f"{name}/{method}").values()]
            for method in ("dense", "gsbp")
        )
        steps = results[f"{name}/gsbp/{recipe.seeds[0]}"]["step"]
        scores = (", ".join(f"{score:.1f}" for score in own) for own in (dense, ours))
        changes = [own - other for own, other in zip(ours, dense, strict=True)]
        yield [name, f"{steps:,}", *scores, with_interval(changes)]
