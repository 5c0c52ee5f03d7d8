"""`make gpu` tells of every failure, and goes on after it."""

import os
import time

import psutil
import pytest
import torch
import torch.distributed as dist

from harness.gpu import Part, run_all
from harness.service import python_path, wait_until
from tests.gpu.checks import run_checks

pytest.importorskip("triton", reason="Triton comes only with torch's CUDA builds for Linux")

BODIES = {
    "works": "pass",
    "raises": "raise ValueError('the cause\\nand more')",
    "crashes": "os._exit(3)",
    "hangs": "print('child', subprocess.Popen(['sleep', '600']).pid); time.sleep(600)",
}


@pytest.fixture
def parts(tmp_path, monkeypatch):
    for name, body in BODIES.items():
        code = f"import os, subprocess, time\ndef main(device_type):\n    {body}\n"
        (tmp_path / f"{name}.py").write_text(code)
    monkeypatch.setenv("PYTHONPATH", python_path(tmp_path))
    return {name: Part(name, 2 if name == "hangs" else 60) for name in BODIES} | {
        "lacking": Part("works", 60, "numpy no_such_package", data="images")
    }


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_each_part_has_its_own_result(parts, tmp_path, capfd):
    (tmp_path / "images/train").mkdir(parents=True)
    assert run_all(dict(reversed(parts.items())), "cpu", tmp_path) == 1
    lines = capfd.readouterr().out.splitlines()
    assert {name: result for name, _, result in (row.split(None, 2) for row in lines[-5:])} == {
        "lacking": f"not run: needs no_such_package, {tmp_path}/images/test",
        "hangs": "FAILED: still running after 2 s",
        "crashes": "FAILED: exit code 3",
        "raises": "FAILED: the cause",
        "works": "passed",
    }
    [child] = (int(line.split()[1]) for line in lines if line.startswith("child"))
    wait_until(lambda: has_ended(child), 10)


def test_a_part_that_cannot_run_is_no_failure_unless_none_can(parts):
    assert run_all({name: parts[name] for name in ("works", "lacking")}, "cpu") == 0
    assert run_all({"lacking": parts["lacking"]}, "cpu") == 1


def agrees(rank, device):
    dist.all_reduce(total := torch.tensor(rank))
    return total


def differs(rank, device):
    return torch.tensor(rank)


def leaves_its_peer_waiting(rank, device):
    assert rank == 0
    time.sleep(600)


def crashes(rank, device):
    os._exit(1)


def test_the_checks_after_a_failed_one_still_run():
    checks = {"a": agrees, "b": differs, "c": leaves_its_peer_waiting, "d": crashes, "e": agrees}
    with pytest.raises(AssertionError, match=r"^b on 2 ranks; c on 2 ranks; d on 2 ranks\b(?!;)"):
        run_checks("gloo", "cpu", {2: checks})
