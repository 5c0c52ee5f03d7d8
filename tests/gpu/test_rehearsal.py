"""Every part of `make gpu` on the CPU, which keeps them working between runs on a GPU."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from harness.gpu import PARTS
from harness.service import python_path
from tests.gpu import gloo, nccl
from tests.gpu.checks import run_checks
from tests.gpu.scripts import USUAL_CHECKS

pytestmark = pytest.mark.full
pytest.importorskip("triton", reason="Triton comes only with torch's CUDA builds for Linux")


def rehearse(*arguments, **environment):
    """Returns the output, and the table's result for each part."""
    command = [sys.executable, "-m", "harness.gpu", "--rehearse", *arguments]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout, dict(re.findall(rf"^({'|'.join(PARTS)}) +\d+  (.*)", done.stdout, re.M))


def test_every_method():
    run_checks("gloo", "cpu", {2: gloo.EVERY_METHOD})


def test_the_checks_on_two_ranks():
    run_checks("gloo", "cpu", {2: nccl.ON_TWO})


def test_the_checks_on_four_ranks():
    run_checks("gloo", "cpu", {4: USUAL_CHECKS | nccl.ON_FOUR})


def test_only_torch_triton_and_numpy_are_needed_and_the_other_parts_say_what_they_lack():
    parts = "kernels", "cost", "accuracy", "trainers"
    output, results = rehearse(*parts, PYTHONPATH=python_path(Path(__file__).with_name("bare")))
    assert results == {
        "kernels": "passed",
        "cost": "passed",
        "accuracy": "not run: needs PIL, DATA=FOLDER with cifar10-jpeg/ in it",
        "trainers": "not run: needs accelerate, lightning, transformers",
    }
    rows = list(map(json.loads, re.findall(r"^.+/\d (\{.*)", output, re.M)))
    assert len(rows) == 7
    for row in rows:
        assert row["ratio"] >= 100
        assert row["kernels"][1] > row["kernels"][0]


def test_the_parts_that_need_more(tmp_path):
    noise = np.random.default_rng(0)
    for split, count in ("train", 128), ("test", 16):
        for name, colour in ("red", (200, 60, 60)), ("blue", (60, 60, 200)):
            (folder := tmp_path / "cifar10-jpeg" / split / name).mkdir(parents=True)
            for index in range(count):
                pixels = colour + noise.integers(-50, 50, (16, 16, 3))
                Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{index}.jpg")
    parts = "accuracy", "trainers", "sites", "ray"
    assert rehearse(*parts, "--data", tmp_path)[1] == dict.fromkeys(parts, "passed")
