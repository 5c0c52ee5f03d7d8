"""`gsbp plan`, against real runs."""

import json
import subprocess
import sys

import pytest
import torch

from gsbp_ray.planning.estimate import Run, estimate
from gsbp_ray.planning.model_size import size_of
from gsbp_ray.spec.job import JobSpec
from gsbp_ray.workloads.tasks import open_task
from harness.hub_load import measure_hub
from harness.memory import worker_bytes
from tests.support.language import text_data, write_tiny_llama

LINK = {"step_s": 4, "mbit": 300}
WITHOUT_TORCH = """
import sys
sys.modules.update(torch=None, ray=None)
from gsbp_ray.cli.main import main
main()
"""


def plan(flags):
    command = [sys.executable, "-c", WITHOUT_TORCH, "plan", *flags.split()]
    return subprocess.run(command, capture_output=True, text=True)


def test_it_answers_for_seven_billion_without_torch_or_ray():
    flags = "--parameters 7e9 --nodes 3 --gpus 8 --step-s 4 --mbit 300 --latency-ms 100"
    found = json.loads(plan(f"{flags} --json").stdout)
    assert found["asked"]["round"]["bytes"] == pytest.approx(280e6, rel=1e-4)
    assert found["asked"]["step_s"] == pytest.approx(4 + 2 * 280 * 8 / 300 + 0.1, rel=1e-3)
    assert found["ddp_step_s"] == pytest.approx(4 + 4 / 3 * 28_000 * 8 / 300, rel=1e-3)
    assert found["auto"]["step_s"] < 1.1 * 4
    assert found["gpu_bytes"] < 24e9 < found["hub_bytes"] < 64e9
    assert f"{found['hub_bytes'] / 1e9:.1f} GB" in plan(flags).stdout


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--nodes 3", "a plan needs --parameters, --step-s, --mbit"),
        ("--parameters nan --nodes 3 --step-s 1 --mbit 1", "Invalid value for '--parameters'"),
        ("--parameters 10 --nodes 3 --step-s 1 --mbit 1", "cannot reach a ratio of 100"),
    ],
)
def test_what_cannot_be_planned_is_refused(flags, words):
    answer = plan(flags)
    assert (answer.returncode, words in answer.stderr) == (2, True)


@pytest.mark.parametrize(
    "lora", [{}, {"lora_rank": 4}, {"lora_rank": 4, "lora_targets": ["q_proj"]}]
)
def test_a_specs_weights_are_counted_from_its_files(tmp_path, lora):
    spec = JobSpec(
        model={"name": f"hf:{write_tiny_llama(tmp_path)}", **lora}, data=text_data(tmp_path)
    )
    weights = list(open_task(spec, torch.device("cpu")).build_model().parameters())
    trained, frozen = ([p for p in weights if p.requires_grad == x] for x in (True, False))
    assert size_of(spec) == (sum(p.numel() for p in trained), sum(p.nbytes for p in frozen))


def test_a_spec_gives_its_sites_and_its_plan(tmp_path):
    spec = {
        "sites": {"min": 5},
        "cluster": {"workers": 4},
        "compression": {"ratio": 200, "delay": 1},
    }
    (path := tmp_path / "spec.json").write_text(json.dumps(spec))
    assert "pass the number that are trained as --parameters" in plan(f"{path} --mbit 1").stderr
    found = json.loads(plan(f"{path} --parameters 1e8 --step-s 1 --mbit 50 --json").stdout)
    assert [found["run"][key] for key in ("nodes", "gpus", "shard")] == [5, 4, False]
    assert found["asked"]["plan"] == "200x with a delay of 1"


def test_a_sharded_spec_needs_to_be_told_its_nodes(tmp_path):
    (path := tmp_path / "spec.json").write_text('{"cluster": {"workers": 16, "shard": true}}')
    flags = f"{path} --parameters 7e9 --step-s 4 --mbit 300 --json"
    assert "pass --nodes or --gpus" in plan(flags).stderr
    for layout in "--nodes 2", "--gpus 8":
        found = json.loads(plan(f"{flags} {layout}").stdout)["run"]
        assert [found[key] for key in ("nodes", "gpus", "shard")] == [2, 8, True]


@pytest.mark.full
@pytest.mark.parametrize(
    ("gpus", "how", "dtype"),
    [(1, "whole", "fp32"), (2, "share_state", "fp32"), (2, "shard", "bf16")],
)
def test_a_workers_memory_is_within_15_percent_of_a_real_run(gpus, how, dtype):
    size = 32 * 1024**2
    flags = {name: how == name for name in ("shard", "share_state")}
    run = Run(parameters=size, nodes=2, gpus=gpus, has_hub=False, dtype=dtype, **flags, **LINK)
    _, peak, _ = worker_bytes(size, gpus, how, torch.float32 if dtype == "fp32" else torch.bfloat16)
    assert estimate(run).gpu_bytes == pytest.approx(peak, rel=0.15)


@pytest.mark.full
def test_a_hubs_memory_and_bytes_are_within_15_percent_of_a_real_run():
    sites = 3
    found = estimate(Run(parameters=2 * 10**8, nodes=sites, gpus=1, **LINK))
    measured = measure_hub(2 * 10**8, sites, rounds=8)
    assert found.hub_bytes == pytest.approx(measured["added_bytes"], rel=0.15)
    assert found.asked.round.bytes == pytest.approx(measured["bytes"] / sites, rel=0.01)
