"""The GPU kernels without a GPU: in Triton's interpreter, and through its compiler."""

import os
import subprocess
import sys

import pytest

pytest.importorskip("triton", reason="Triton comes only with torch's CUDA builds for Linux")


def run(task, **environment):
    # Triton reads its mode when kernels are defined, so each mode needs a process.
    command = [sys.executable, "-m", "tests.support.triton_tasks", *task]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_the_interpreter_agrees_with_the_oracle():
    assert run(["interpret"], TRITON_INTERPRET="1") == ["agrees"]


@pytest.mark.full
@pytest.mark.parametrize("architecture", ["80", "90"])
def test_every_kernel_compiles(architecture, tmp_path):
    compiled = run(["compile", architecture], TRITON_CACHE_DIR=str(tmp_path))
    sampler = "_find_top _add_weights _make_keys _find_threshold _count_drawn _list_drawn _learn"
    assert set(compiled) == {
        *sampler.split(),
        "_encode",
        "_reduce",
        "_land",
        "_show",
        "_correct",
        "_sum_spans",
    }
