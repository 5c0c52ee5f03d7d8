"""The GPU benchmark without a GPU, and without the packages that a GPU machine may lack."""

import math
import os
import subprocess
import sys

import pytest

pytest.importorskip("triton", reason="Triton comes only with torch's CUDA builds for Linux")
ABSENT = "numba", "ray", "torchvision", "pydantic", "matplotlib", "scipy", "pytest", "psutil"


@pytest.mark.full
def test_the_benchmark_runs_with_only_torch_and_triton(tmp_path):
    for name in ABSENT:
        (tmp_path / f"{name}.py").write_text(f"raise ModuleNotFoundError({name!r}, name={name!r})")
    command = [sys.executable, "-m", "benchmarks.gpu", "--rehearse"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    rows = [line.strip("| ").split(" | ") for line in done.stdout.splitlines() if "gloo" in line]
    assert [row[1] for row in rows] == 2 * ["dense", "gsbp", "gsbp, delay 1"]
    for _, method, _, ratio, loss, _ in rows:
        assert math.isfinite(float(loss))
        assert method == "dense" or float(ratio.removesuffix("x")) >= 100
