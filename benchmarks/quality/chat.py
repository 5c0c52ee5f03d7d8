"""Fine-tunes SmolLM2-135M-Instruct on GSM8K, as jobs of a real service."""

import tempfile
from functools import partial
from pathlib import Path

from benchmarks.saved import Results, Rows
from benchmarks.workloads.chat import spec_of
from harness.service import serve

# What is trained, the steps, and a worker's batch. The default is 4, and 1 keeps a run to minutes.
RECIPES = "LoRA/20/1", "LoRA/200/1", "all weights/20/1", "all weights/20/4", "all weights/200/1"


def fine_tune(recipe: str, method: str, folder: Path) -> Results:
    trained, steps, batch = recipe.split("/")
    spec = spec_of(folder, trained, batch_size=int(batch), max_steps=int(steps))
    with tempfile.TemporaryDirectory() as home, serve(Path(home)) as service:
        job = service.wait(service.submit(spec | {"compression": {"method": method}}), seconds=7200)
    assert job["state"] == "succeeded", job["reason"]
    summary = job["summary"]
    return {
        "before": summary["initial_scores"]["eval_loss"],
        "loss": summary["scores"]["eval_loss"],
        "compression_ratio": summary["compression_ratio"],
    }


TRIALS = {f"{r}/{m}": partial(fine_tune, r, m) for r in RECIPES for m in ("dense", "gsbp")}


def table(results: Results) -> Rows:
    yield ["Trained", "Steps", "Batch", "Before", "Dense", "`gsbp`", "Over dense"]
    for recipe in RECIPES:
        dense, ours = (results[f"{recipe}/{method}"] for method in ("dense", "gsbp"))
        losses = (f"{loss:.3f}" for loss in (dense["before"], dense["loss"], ours["loss"]))
        yield [*recipe.split("/"), *losses, f"{ours['loss'] / dense['loss'] - 1:+.1%}"]
