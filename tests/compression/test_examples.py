"""The docs' examples, under torchrun."""

import re
import socket
import subprocess

import pytest

from harness.service import BIN, REPOSITORY, clean_environment


@pytest.mark.parametrize(
    ("name", "ratio"),
    [
        ("optimizer", 100),
        pytest.param("hook", 100, marks=pytest.mark.full),
        pytest.param("lightning", 100, marks=pytest.mark.full),
        pytest.param("transformers", 100, marks=pytest.mark.full),
        pytest.param("accelerate", 100, marks=pytest.mark.full),
        pytest.param("fsdp", 100, marks=pytest.mark.full),
    ],
)
def test_an_example_trains_without_what_jobs_need(name, ratio, tmp_path):
    absent = ["ray", "fastapi", "pyarrow", "datasets", "sqlalchemy"]  # datasets needs pyarrow
    # Lightning's torchmetrics imports it wherever pip lists it.
    absent += ["torchvision"] * (name != "lightning")
    (tmp_path / "sitecustomize.py").write_text(
        f"import sys; sys.modules.update(dict.fromkeys({absent}))"
    )
    ranks = f"--nproc-per-node={4 if name == 'fsdp' else 2}"
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    where = "--master-addr=127.0.0.1", f"--master-port={port}"
    done = subprocess.run(
        [BIN / "torchrun", ranks, *where, REPOSITORY / f"examples/with_{name}.py"],
        env=clean_environment(
            PYTHONPATH=f"{tmp_path}:{REPOSITORY}", GLOO_SOCKET_IFNAME=socket.if_indextoname(1)
        ),
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert_has_learnt(done.stdout, ratio)


def assert_has_learnt(output, ratio):
    accuracy, reached = map(float, re.search(r"accuracy (\S+), ratio (\S+)", output).groups())
    assert accuracy > 0.92
    assert reached >= ratio
