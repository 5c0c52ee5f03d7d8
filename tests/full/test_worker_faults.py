"""Faults in workers and on the disk, injected for real."""

import json
import subprocess
import time

import pytest

from harness.service import BIN, REPOSITORY, clean_environment, serve, wait_until
from tests.full.scenarios import (
    assert_as_if_undisturbed,
    assert_no_worker_is_left,
    await_new_checkpoint,
    steerable_spec,
)
from tests.support.processes import alive

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=200m", "tmpfs", home], check=True)
    (home / "runs").mkdir()
    try:
        with serve(home, "--allow-module", "tests.full") as running:
            yield running
    finally:
        subprocess.run(["umount", "--lazy", home], check=True)


def test_killed_and_frozen_workers_change_nothing(service, tmp_path):
    (tmp_path / "faults").write_text("SIGKILL\nSIGKILL in a checkpoint\nCUDA\nSIGSTOP")
    job_id = service.submit(steerable_spec(tmp_path, timeout_s=10, max_failures=4))
    assert_as_if_undisturbed(service, job_id, tmp_path)
    log = service.logs(job_id)
    assert [f"Attempt {n} failed" in log for n in range(1, 6)] == [True] * 4 + [False]
    assert "Attempt 3 failed: AcceleratorError on rank 1: CUDA error" in log
    assert "Continuing from the checkpoint of step 80." in log
    assert "restarted after a fault: rank 0 lost its peers" in service.job(job_id)["notice"]
    assert_no_worker_is_left(service)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("nan", "the weights of rank 1 hold inf or NaN at step 25"),
        ("memory", "out of memory on rank 1"),
        ("exception", "KeyError on rank 1: 'the real cause'"),
    ],
)
def test_a_jobs_own_fault_is_named_and_not_retried(service, tmp_path, fault, reason):
    (tmp_path / "faults").write_text(fault)
    (tmp_path / "old").touch()
    job = service.wait(service.submit(steerable_spec(tmp_path)))
    assert job["state"] == "failed"
    assert job["reason"].startswith(reason)
    assert service.logs(job["id"]).count("Training tests.full.faulty") == 1
    assert service.metrics(job["id"])[-1]["step"] == 22
    assert_no_worker_is_left(service)


def test_workers_and_drivers_share_one_budget_of_faults(service, tmp_path):
    (tmp_path / "faults").write_text("SIGKILL\nhang")
    job_id = service.submit(steerable_spec(tmp_path, max_failures=1))
    wait_until(lambda: "restarted after a fault" in (service.job(job_id)["notice"] or ""))
    service.processes("gsbp_ray.cluster.driver")[-1].kill()
    job = service.wait(job_id)
    assert (job["state"], job["cause"]) == ("failed", "driver_lost")
    assert_no_worker_is_left(service)


@pytest.mark.parametrize("flags", [["--force"], []], ids=["by force", "by the time limit"])
def test_a_job_that_hangs_can_be_stopped_and_deleted(service, tmp_path, flags):
    (tmp_path / "faults").write_text("hang")
    job_id = service.submit(steerable_spec(tmp_path, stop_timeout_s=3600 if flags else 3))
    wait_until(lambda: service.job(job_id)["progress"]["step"] == 22)
    assert json.loads(service.run("stop", job_id, *flags, "--json").stdout)["stopping"]
    job = service.wait(job_id)
    assert (job["state"], job["cause"], job["stopping"]) == ("stopped", "forced", False)
    assert ("had not stopped within 3 s" in job["reason"]) == (not flags)
    assert service.client.delete(f"/v1/jobs/{job_id}").status_code == 204
    assert_no_worker_is_left(service)
    assert not (service.home / "runs" / job_id).exists()


def test_training_goes_on_while_the_storage_is_unwritable_or_away(service, tmp_path):
    (tmp_path / "slow").touch()
    job_id, runs = service.submit(steerable_spec(tmp_path, max_failures=0)), service.home / "runs"
    outages = [
        (["mount", "-o", "bind,ro", runs, runs], ["umount", "--lazy", runs]),
        (["mount", "-t", "tmpfs", "tmpfs", runs], ["umount", "--lazy", runs]),
    ]
    for begin, end in outages:
        await_new_checkpoint(service, job_id)
        subprocess.run(begin, check=True)
        time.sleep(8)
        subprocess.run(end, check=True)
    await_new_checkpoint(service, job_id)
    (tmp_path / "slow").unlink()
    assert_as_if_undisturbed(service, job_id, tmp_path)
    log = service.logs(job_id)
    assert "Cannot use the checkpoints; trying for 300 s: [Errno 30] Read-only" in log
    assert "run.json is gone" in log


def test_a_launch_that_was_given_up_writes_nothing_when_it_wakes(service, tmp_path):
    """The service did not start this one, so it has no Ray job to end."""
    (tmp_path / "slow").touch()
    spec = steerable_spec(tmp_path, cpus_per_worker=0.5) | {"name": "frozen"}
    (tmp_path / "spec.json").write_text(json.dumps(spec))
    command = [
        BIN / "ray",
        "job",
        "submit",
        "--no-wait",
        "--",
        "python",
        REPOSITORY / "jobs/train.py",
    ]
    environment = clean_environment(**service.ray_environment)
    subprocess.run([*command, tmp_path / "spec.json"], env=environment, check=True)
    job_id = wait_until(lambda: service.named("frozen"))[0]["id"]
    await_new_checkpoint(service, job_id)
    driver, workers = (
        service.processes("jobs/train.py")[-1],
        service.processes("ray::RayTrainWorker"),
    )
    driver.suspend()
    assert service.run("stop", job_id, "--force", "--wait").returncode == 0
    service.client.post(f"/v1/jobs/{job_id}/resume").raise_for_status()
    wait_until(lambda: not alive(workers))
    wait_until(lambda: "Continuing from the checkpoint" in service.logs(job_id))
    driver.resume()
    wait_until(lambda: not alive([driver]))
    (tmp_path / "slow").unlink()
    assert_as_if_undisturbed(service, job_id, tmp_path)


def test_a_full_disk_fails_clearly_and_loses_nothing(service, tmp_path):
    (tmp_path / "slow").touch()
    job_id = service.submit(steerable_spec(tmp_path, storage_timeout_s=20))
    wait_until(lambda: "Saved the checkpoint" in service.logs(job_id))
    filler = service.home / "runs/filler"
    subprocess.run(["dd", "if=/dev/zero", f"of={filler}", "bs=1M"], capture_output=True)
    wait_until(lambda: "the storage is full" in (service.job(job_id)["notice"] or ""), 60)
    job = service.wait(job_id)
    assert (job["state"], job["cause"]) == ("failed", "storage")
    assert job["reason"].startswith("the storage has failed for 20 s")
    assert "No space left on device" in job["reason"]
    assert service.client.post("/v1/jobs", json={}).status_code == 503

    filler.unlink()
    (tmp_path / "slow").unlink()
    service.client.post(f"/v1/jobs/{job_id}/resume").raise_for_status()
    assert_as_if_undisturbed(service, job_id, tmp_path)
