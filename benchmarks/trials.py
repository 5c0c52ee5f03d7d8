"""Trains specs with the jobs' own loop, over plain processes, and keeps what each reached."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from benchmarks import machine
from gsbp_ray.errors import NonFiniteError
from gsbp_ray.runs.folder import RunFolder
from gsbp_ray.spec.job import JobSpec
from gsbp_ray.spec.reading import load_spec
from gsbp_ray.training.allocator import allocator_environment
from harness.local_run import continue_locally, create_run

_RECIPE = Path(__file__).parents[1] / "jobs" / "cifar10-gsbp.yaml"
_DAY_S = 86_400
_FIGURES = {"step", "accuracy", "map", "ap50", "eval_loss", "compression_ratio"}

Evaluations = list[dict[str, Any]]  # none, where training diverged


def cifar_recipe(data: str) -> JobSpec:
    return load_spec(_RECIPE).changed("data", path=data).changed("training", eval_every_steps=780)


def with_16_workers(recipe: JobSpec) -> JobSpec:
    return recipe.changed("cluster", workers=16).changed("training", batch_size=8)


def without_shared_momentum(spec: JobSpec) -> JobSpec:
    if spec.compression.method != "gsbp":
        return spec
    return spec.changed(
        "compression", options=spec.compression.options | {"shared_momentum": False}
    )


def run_missing(suite: str, specs: Mapping[str, JobSpec], shared_momentum: bool = False) -> None:
    """Saves after each trial, and skips those that are saved."""
    os.environ |= allocator_environment()
    machine.share_cores_calmly()
    for name, spec in specs.items():
        if machine.lacks(suite, name):
            print(f"Training {name}", flush=True)
            machine.add(
                suite, name, _train(spec if shared_momentum else without_shared_momentum(spec))
            )


def evaluations(folder: RunFolder) -> Evaluations:
    evaluated = (metric for metric in folder.metrics.read() if metric.score is not None)
    return [metric.model_dump(include=_FIGURES, exclude_none=True) for metric in evaluated]


def _train(spec: JobSpec) -> Evaluations:
    spec = spec.changed("cluster", timeout_s=_DAY_S, setup_timeout_s=_DAY_S)
    with tempfile.TemporaryDirectory() as storage:
        folder = create_run(storage, **spec.model_dump())
        try:
            return evaluations(continue_locally(folder, deadline_s=_DAY_S))
        except NonFiniteError:
            return []
