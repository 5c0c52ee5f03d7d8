"""Language models as jobs of a real service, each beside dense, on one seed.

    python -m benchmarks.language_jobs FOLDER [NAME...]

FOLDER holds python-docs.txt. distilgpt2 is downloaded from Hugging Face.
"""

import tempfile
from pathlib import Path
from typing import Any

from benchmarks import arguments, machine
from harness.service import Service, serve

SPECS: dict[str, dict[str, Any]] = {
    "gpt-mini": {"model": {"name": "gpt-mini"}, "training": {}, "data": {}},
    "distilgpt2": {
        "model": {"name": "hf:distilbert/distilgpt2"},
        "training": {"batch_size": 2, "max_steps": 40, "eval_every_steps": 20},
        "data": {"sequence_length": 128, "validation_fraction": 0.002},
    },
}


def measure(service: Service, name: str, method: str, folder: str) -> dict[str, Any]:
    spec, path = SPECS[name], Path(folder, "python-docs.txt").absolute()
    data = spec["data"] | {"name": "text", "path": str(path)}
    training = spec["training"] | {"seed": 1}
    changes = {"data": data, "training": training, "compression": {"method": method}}
    job = service.wait(service.submit(spec | changes), seconds=7200)
    assert job["state"] == "succeeded", job["reason"]
    curve = {m["step"]: m["eval_loss"] for m in service.metrics(job["id"]) if m["scores"]}
    return job["summary"] | {"steps": job["progress"]["step"], "curve": curve}


def main(folder: str, *names: str) -> None:
    with tempfile.TemporaryDirectory() as home, serve(Path(home)) as service:
        for name in names or SPECS:
            for method in ("dense", "gsbp"):
                if machine.lacks("language_jobs", key := f"{name}/{method}"):
                    machine.add("language_jobs", key, measure(service, name, method, folder))


if __name__ == "__main__":
    main(*arguments.data_and_names(__doc__, list(SPECS)))
