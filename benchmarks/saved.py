"""The saved results: a file for each suite, which also says what it was measured on."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock

FOLDER = Path(__file__).parent / "results"

Results = dict[str, Any]  # by trial
Rows = Iterator[list[str]]  # a table, the headings first


def load(suite: str) -> Results:
    return _read(suite)["trials"]


def machines(suite: str) -> list[str]:
    return _read(suite)["machines"]


def add(suite: str, trial: str, result: Any, machine: str | None = None) -> None:
    """Several commands may add to one file at once."""
    with FileLock(FOLDER / ".lock"):
        known = dict.fromkeys([*machines(suite), machine or _this_machine()])
        saved = {"machines": list(known), "trials": load(suite) | {trial: result}}
        (draft := FOLDER / f"{suite}.tmp").write_text(f"{json.dumps(saved, indent=1)}\n")
        draft.replace(FOLDER / f"{suite}.json")
    print(f"Saved {suite}/{trial}", flush=True)


def as_markdown(table: Rows) -> str:
    rows = list(table)
    top, *others = (f"| {' | '.join(row)} |\n" for row in rows)
    return "".join([top, f"|{'---|' * len(rows[0])}\n", *others])


def _read(suite: str) -> dict[str, Any]:
    path = FOLDER / f"{suite}.json"
    return json.loads(path.read_text()) if path.exists() else {"machines": [], "trials": {}}


def _this_machine() -> str:
    name = torch.cpu.get_capabilities()["cpu_name"]
    return f"{name} ({torch.backends.cpu.get_cpu_capability()}) with {os.cpu_count()} cores"
