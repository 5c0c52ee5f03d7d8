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
        pytest.param("lightning", 100, marks=pytest.mark.full),
        pytest.param("transformers", 100, marks=pytest.mark.full),
        pytest.param("accelerate", 100, marks=pytest.mark.full),
        pytest.param("fsdp", 100, marks=pytest.mark.full),
    ],
)
def test_an_example_trains_without_what_jobs_need(name, ratio, tmp_path):
    absent = ["ray", "fastapi", "pyarrow", "sqlalchemy"]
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


@pytest.mark.parametrize("name", ["lightning", "transformers", "accelerate", "ray_train", "fsdp"])
def test_a_trainers_page_starts_with_lines_of_its_example(name):
    page = (REPOSITORY / f"docs/{name.replace('_', '-')}.md").read_text()
    added = {
        line[1:].strip()
        for line in re.search(r"```diff\n(.*?)```", page, re.S)[1].splitlines()
        if line[:1] == "+"
    }
    example = (REPOSITORY / f"examples/with_{name}.py").read_text()
    assert added
    assert added <= {line.strip() for line in example.splitlines()}


def test_the_docs_show_the_examples_as_they_are():
    def lines(name):
        return set((REPOSITORY / f"examples/with_{name}.py").read_text().splitlines())

    diffs = re.findall(r"```diff\n(.*?)```", (REPOSITORY / "docs/own-script.md").read_text(), re.S)
    for name, diff in zip(["optimizer", "hook"], diffs, strict=True):
        assert {line[1:] for line in diff.splitlines() if line[:1] != "-"} <= lines(name)
        assert {line[1:] for line in diff.splitlines() if line[:1] != "+"} <= lines("ddp")
    own_method = (REPOSITORY / "examples/own_method.py").read_text()
    assert own_method in (REPOSITORY / "docs/methods.md").read_text()
