"""Fine-tunes SmolLM2-135M-Instruct on GSM8K as jobs of a real service, each beside dense.

    python -m benchmarks.chat FOLDER [PATTERN...]

FOLDER holds gsm8k-train.jsonl. A pattern, such as "LoRA/20/*", picks trials by what is
trained/steps/batch/method. The model is downloaded from Hugging Face.
"""

import tempfile
from pathlib import Path
from typing import Any

from benchmarks import arguments, machine
from benchmarks.machine import Results, Rows
from harness.service import Service, serve

MODELS: dict[str, dict[str, Any]] = {"LoRA": {"lora_rank": 8}, "all weights": {}}
# What is trained, the steps, and a worker's batch. The default is 4, and 1 keeps a run to minutes.
RECIPES = "LoRA/20/1", "LoRA/200/1", "all weights/20/1", "all weights/20/4", "all weights/200/1"


def spec_of(folder: str, trained: str, **training: Any) -> dict[str, Any]:
    path = Path(folder, "gsm8k-train.jsonl").absolute()
    return {
        "model": {"name": "hf:HuggingFaceTB/SmolLM2-135M-Instruct", **MODELS[trained]},
        "data": {"name": "text", "path": str(path), "validation_fraction": 0.015},
        "training": {"precision": "auto", "seed": 1, **training},
    }


def measure(service: Service, folder: str, trial: str) -> dict[str, Any]:
    trained, steps, batch, method = trial.split("/")
    spec = spec_of(folder, trained, batch_size=int(batch), max_steps=int(steps))
    job = service.wait(service.submit(spec | {"compression": {"method": method}}), seconds=7200)
    assert job["state"] == "succeeded", job["reason"]
    service.client.delete(f"/v1/jobs/{job['id']}")
    summary = job["summary"]
    return {
        "before": summary["initial_scores"]["eval_loss"],
        "loss": summary["scores"]["eval_loss"],
        "compression_ratio": summary["compression_ratio"],
    }


def table(results: Results) -> Rows:
    yield ["Trained", "Steps", "Batch", "Before", "Dense", "`gsbp`", "Ratio", "Over dense"]
    for recipe in RECIPES:
        dense, ours = (results[f"{recipe}/{method}"] for method in ("dense", "gsbp"))
        losses = (f"{loss:.3f}" for loss in (dense["before"], dense["loss"], ours["loss"]))
        excess = f"{ours['loss'] / dense['loss'] - 1:+.1%}"
        yield [*recipe.split("/"), *losses, f"{ours['compression_ratio']:.0f}x", excess]


def main(folder: str, *patterns: str) -> None:
    trials = [f"{recipe}/{method}" for recipe in RECIPES for method in ("dense", "gsbp")]
    with tempfile.TemporaryDirectory() as home, serve(Path(home)) as service:
        for trial in arguments.matching(trials, patterns):
            if machine.lacks("chat", trial):
                machine.add("chat", trial, measure(service, folder, trial))


if __name__ == "__main__":
    main(*arguments.data_and_names(__doc__))
