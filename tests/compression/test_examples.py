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
        pytest.param("ddp", 1, marks=pytest.mark.full),
        pytest.param("hook", 100, marks=pytest.mark.full),
    ],
)
def test_an_example_trains_without_ray(name, ratio, tmp_path):
    (tmp_path / "ray.py").write_text("raise SystemExit('Ray was imported')")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    where = "--master-addr=127.0.0.1", f"--master-port={port}"
    done = subprocess.run(
        [BIN / "torchrun", "--nproc-per-node=2", *where, REPOSITORY / f"examples/with_{name}.py"],
        env=clean_environment(
            PYTHONPATH=str(tmp_path), GLOO_SOCKET_IFNAME=socket.if_indextoname(1)
        ),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    accuracy, reached = map(float, re.search(r"accuracy (\S+), ratio (\S+)", done.stdout).groups())
    assert accuracy > 0.92
    assert reached >= ratio


def test_the_docs_show_the_examples_as_they_are():
    def lines(name):
        return set((REPOSITORY / f"examples/with_{name}.py").read_text().splitlines())

    diffs = re.findall(r"```diff\n(.*?)```", (REPOSITORY / "docs/own-script.md").read_text(), re.S)
    for name, diff in zip(["optimizer", "hook"], diffs, strict=True):
        assert {line[1:] for line in diff.splitlines() if line[:1] != "-"} <= lines(name)
        assert {line[1:] for line in diff.splitlines() if line[:1] != "+"} <= lines("ddp")
    own_method = (REPOSITORY / "examples/own_method.py").read_text()
    assert own_method in (REPOSITORY / "docs/methods.md").read_text()
