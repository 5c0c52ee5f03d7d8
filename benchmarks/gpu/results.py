"""Saves a GPU's results for `benchmarks.report`, without the package that `saved` locks with."""

import json
from pathlib import Path
from typing import Any

import torch
import triton

FOLDER = Path(__file__).parents[1] / "results"


def save(suite: str, trials: dict[str, Any]) -> None:
    """In place of any earlier ones, which may be from another card."""
    versions = f"torch {torch.__version__} and Triton {triton.__version__}"
    saved = {"machines": [f"{torch.cuda.get_device_name()} with {versions}"], "trials": trials}
    (path := FOLDER / f"{suite}.json").write_text(f"{json.dumps(saved, indent=1)}\n")
    print(f"Saved {path}")
