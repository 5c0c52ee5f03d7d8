"""Workers that share GPUs, on a Ray node that declares two. Nothing here computes on one."""

import json

import pytest
import ray
import torch.distributed as dist

from gsbp_ray.errors import SetupError
from harness.service import serve, wait_until

pytestmark = pytest.mark.full

SCRIPTS = {
    "meets": """
import json, os, sys, torch, torch.distributed as dist
dist.init_process_group(os.environ["GSBP_BACKEND"])
cards = [None] * dist.get_world_size()
dist.all_gather_object(cards, os.environ["CUDA_VISIBLE_DEVICES"])
seen = {"cards": cards, "backend": dist.get_backend(), "arguments": sys.argv[1:]}
if dist.get_rank() == 0:
    json.dump(seen, open(f"{os.environ['GSBP_CHECKPOINT_DIR']}/seen.json", "w"))
dist.barrier()
""",
    "waits": """
import os, time
open(f"{os.environ['GSBP_CHECKPOINT_DIR']}/{os.environ['RANK']}", "w")
time.sleep(600)
""",
    # As torch words it, on two lines.
    "wants_nccl": """
raise RuntimeError("NCCL error in: NCCLUtils.cpp\\nDuplicate GPU detected : rank 0 and rank 1")
""",
}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    root = tmp_path_factory.mktemp("code")
    for name, code in SCRIPTS.items():
        (root / f"{name}.py").write_text(code)
    resources = {"RAY_OVERRIDE_RESOURCES": json.dumps({"CPU": 4, "GPU": 2})}
    flags = "--script-root", root, "--allow-module", __name__
    with serve(tmp_path_factory.mktemp("home"), *flags, **resources) as running:
        yield running


def submit(service, name, workers, share, *arguments):
    cluster = {"workers": workers, "use_gpu": True, "gpus_per_worker": share, "cpus_per_worker": 1}
    return service.submit({"script": {"path": f"{name}.py", "args": arguments}, "cluster": cluster})


def files_of(service, job_id):
    return service.home / "runs" / job_id / "script"


def test_four_ranks_meet_through_gloo_and_each_sees_its_own_card(service):
    job = service.wait(submit(service, "meets", 4, 0.5, "{GSBP_BACKEND}"))
    assert job["state"] == "succeeded", service.logs(job["id"])
    seen = json.loads((files_of(service, job["id"]) / "seen.json").read_text())
    assert sorted(seen.pop("cards")) == ["0", "0", "1", "1"]
    assert seen == {"backend": "gloo", "arguments": ["gloo"]}


def data_that_tell_of_their_worker():
    """It ends the job before anything needs the card."""
    dist.all_gather_object(cards := [None, None], ray.get_gpu_ids())
    raise SetupError(f"{dist.get_backend()} on {len({card for [card] in cards})} card")


def test_a_tasks_workers_share_a_card_through_gloo(service):
    data = {"name": f"{__name__}:data_that_tell_of_their_worker"}
    cluster = {"use_gpu": True, "gpus_per_worker": 0.5}
    job = service.wait(service.submit({"data": data, "cluster": cluster}))
    assert job["reason"] == "gloo on 1 card", service.logs(job["id"])


def test_shares_that_fit_only_in_total_are_refused(service):
    job = service.wait(submit(service, "meets", 3, 0.6))
    assert job["state"] == "failed"
    assert "0.6 GPU each, but the cluster has 4 CPU and 2 GPU, which is room for 2" in job["reason"]


def test_a_job_waits_while_the_free_shares_lie_on_different_cards(service):
    first = submit(service, "waits", 2, 0.6)
    wait_until(lambda: len(list(files_of(service, first).glob("[01]"))) == 2)
    second = submit(service, "meets", 1, 0.7)
    wait_until(lambda: "leave only smaller parts" in (service.job(second)["reason"] or ""), 120)
    service.client.post(f"/v1/jobs/{first}/stop").raise_for_status()
    assert service.wait(second)["state"] == "succeeded"


def test_a_script_that_expects_a_whole_card_is_told_so_and_not_restarted(service):
    job = service.wait(submit(service, "wants_nccl", 2, 0.5))
    assert (job["state"], job["cause"], job["notice"]) == ("failed", "job_error", None)
    assert "must use the backend in GSBP_BACKEND" in job["reason"]
