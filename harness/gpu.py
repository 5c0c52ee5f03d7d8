"""Runs the tests and benchmarks that need a GPU, each part in a process of its own.

One card is enough. It exits with 1 if a part has failed, or if none could run.
"""

import os
import signal
import subprocess
import sys
import time
from argparse import ArgumentParser
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import NamedTuple

import torch

REPOSITORY = Path(__file__).parents[1]
PASSED, FAILED, NOT_RUN = "passed", "FAILED", "not run"


class Part(NamedTuple):
    """A module whose `main` takes a device type, and then the folder of its data if it has any."""

    module: str
    limit_s: float
    packages: str = ""  # that it imports beside torch, Triton and numpy
    data: str = ""  # in the folder that the command is given


_FOR_A_HUB = "filelock httpx msgspec numba psutil pyarrow pydantic safetensors zmq"
_FOR_A_JOB = f"{_FOR_A_HUB} imagecodecs jinja2 PIL pycocotools ray sklearn tensorboardX torchvision"
PARTS = {
    "kernels": Part("tests.gpu.kernels", 180),
    "nccl": Part("tests.gpu.nccl", 200),
    "cost": Part("benchmarks.gpu.cost", 200),
    "accuracy": Part("benchmarks.gpu.accuracy", 200, "PIL", data="cifar10-jpeg"),
    "gloo": Part("tests.gpu.gloo", 150),
    "trainers": Part("tests.gpu.trainers", 150, "accelerate lightning transformers"),
    "sites": Part("tests.gpu.sites", 150, _FOR_A_HUB),
    "ray": Part("tests.gpu.on_ray", 180, _FOR_A_JOB),
}


def lacks(part, device_type, data):
    """All that the part needs and does not find here."""
    missing = [name for name in f"triton numpy {part.packages}".split() if not find_spec(name)]
    if part.data and not data:
        missing.append(f"DATA=FOLDER with {part.data}/ in it")
    elif part.data:
        splits = (data / part.data / split for split in ("train", "test"))
        missing += [str(split) for split in splits if not split.is_dir()]
    return ["a GPU"] * (device_type == "cuda" and not torch.cuda.is_available()) + missing


def run(part, device_type, data=None):
    """Returns its result in a few words."""
    if missing := lacks(part, device_type, data):
        return f"{NOT_RUN}: needs {', '.join(missing)}"
    paths = filter(None, [REPOSITORY, REPOSITORY / "api", os.environ.get("PYTHONPATH")])
    variables = {"PYTHONPATH": os.pathsep.join(map(str, paths)), "PYTHONUNBUFFERED": "1"}
    arguments = [device_type, data / part.data] if part.data else [device_type]
    with NamedTemporaryFile("r") as reason:
        command = [sys.executable, "-m", "harness.gpu_part", part.module, reason.name, *arguments]
        process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, env=os.environ | variables, process_group=0
        )
        try:
            code = process.wait(part.limit_s)
        except subprocess.TimeoutExpired:
            return f"{FAILED}: still running after {part.limit_s:g} s"
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # its ranks too, which would hold the card
            process.wait()
        return f"{FAILED}: {reason.read() or f'exit code {code}'}" if code else PASSED


def run_all(parts, device_type, data=None):
    """Prints a table at the end, and returns the exit code."""
    rows = []
    for name, part in parts.items():
        print(f"=== {name}", flush=True)
        started, result = time.monotonic(), run(part, device_type, data)
        rows.append((name, round(time.monotonic() - started), result))
        print(f"=== {name}: {result}", flush=True)
    print("\nA rehearsal on the CPU, which shows nothing about a GPU." * (device_type == "cpu"))
    for name, seconds, result in [("Part", "Seconds", "Result"), *rows]:
        print(f"{name:<10}{seconds:>7}  {result}")
    results = [result for *_, result in rows]
    return int(PASSED not in results or any(result.startswith(FAILED) for result in results))


def main():
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--data", type=Path, metavar="FOLDER", help="it holds cifar10-jpeg/")
    parser.add_argument("--rehearse", action="store_true", help="at a tiny size on the CPU")
    given = parser.parse_args()
    if unknown := [name for name in given.parts if name not in PARTS]:
        parser.error(f"there is no part {unknown[0]}: choose from {', '.join(PARTS)}")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the running part ends too
    chosen = {name: PARTS[name] for name in given.parts or PARTS}
    return run_all(chosen, "cpu" if given.rehearse else "cuda", given.data)


if __name__ == "__main__":
    sys.exit(main())
