"""Where results are kept, and what they were measured on."""

import fcntl
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from gsbp_ray.training.precision import uses_bf16

RESULTS = Path(__file__).parent / "results"

Results = dict[str, Any]
Rows = Iterator[list[Any]]  # a table, the headings first


def describe(device: torch.device) -> dict[str, Any]:
    if device.type == "cuda":
        return {"processor": torch.cuda.get_device_name(device), "torch": torch.__version__}
    name = torch.cpu.get_capabilities()["cpu_name"]
    processor = f"{name} ({torch.backends.cpu.get_cpu_capability()}), {os.cpu_count()} cores"
    auto = "bf16" if uses_bf16("auto", device) else "fp32"
    return {"processor": processor, "torch": torch.__version__, "precision auto": auto}


def as_markdown(table: Rows) -> str:
    headings, *rows = table
    return "".join(f"| {' | '.join(row)} |\n" for row in (headings, ["---"] * len(headings), *rows))


def share_cores_calmly() -> None:
    """Workers outnumber cores here, and would keep interrupting each other."""
    if os.sched_getscheduler(0) == os.SCHED_OTHER:
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def load(name: str) -> dict[str, Any]:
    path = RESULTS / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else {}


def lacks(name: str, trial: str) -> bool:
    """Whether the trial is still to be run. A file's timings must all come from one machine."""
    saved, here = load(name), describe(torch.device("cpu"))
    if trial in saved:
        print(f"Keeping {trial} from results/{name}.json", flush=True)
    elif saved.get("machine", here) != here:
        sys.exit(
            f"results/{name}.json was measured on {saved['machine']}, and this is {here}. "
            "Delete the file to measure afresh."
        )
    return trial not in saved


def save(name: str, results: dict[str, Any], device: torch.device) -> None:
    RESULTS.mkdir(exist_ok=True)
    here = describe(device)
    earlier = results.get("machine", here)["processor"].split("; and ")
    here["processor"] = "; and ".join(dict.fromkeys([*earlier, here["processor"]]))
    text = json.dumps({"machine": here} | results | {"machine": here}, indent=2)
    (draft := RESULTS / f"{name}.tmp").write_text(f"{text}\n")
    draft.replace(RESULTS / f"{name}.json")  # another command may be reading it
    print(f"Wrote {RESULTS / name}.json", flush=True)


def add(name: str, trial: str, result: Any) -> None:
    """Several commands may add to one file at once, each on a core of its own."""
    with open(__file__) as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        save(name, load(name) | {trial: result}, torch.device("cpu"))
