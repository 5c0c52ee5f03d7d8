"""Faults in workers and on the disk, injected for real."""

import subprocess

import pytest

from harness.service import serve, wait_until
from tests.full.scenarios import assert_as_if_undisturbed, steerable_spec

pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    (home / "runs").mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=200m", "tmpfs", home / "runs"], check=True)
    try:
        with serve(home, "--allow-module", "tests.full") as running:
            yield running
    finally:
        subprocess.run(["umount", "--lazy", home / "runs"], check=True)


def assert_no_worker_is_left(service):
    wait_until(lambda: not service.processes("ray::RayTrainWorker"), 60)


def test_killed_and_frozen_workers_change_nothing(service, tmp_path):
    (tmp_path / "faults").write_text("SIGKILL\nSIGKILL in a checkpoint\nSIGSTOP")
    job_id = service.submit(steerable_spec(tmp_path, timeout_s=10))
    assert_as_if_undisturbed(service, job_id, tmp_path)
    log = service.logs(job_id)
    assert [f"Attempt {n} failed" in log for n in (1, 2, 3, 4)] == [True, True, True, False]
    assert "Continuing from the checkpoint of step 60." in log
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


def test_a_full_disk_fails_clearly_and_loses_nothing(service, tmp_path):
    (tmp_path / "slow").touch()
    job_id = service.submit(steerable_spec(tmp_path))
    wait_until(lambda: "Saved the checkpoint" in service.logs(job_id))
    filler = service.home / "runs/filler"
    subprocess.run(["dd", "if=/dev/zero", f"of={filler}", "bs=1M"], capture_output=True)
    job = service.wait(job_id)
    assert job["state"] == "failed"
    assert "No space left on device" in job["reason"]
    assert service.client.post("/v1/jobs", json={}).status_code == 503

    filler.unlink()
    (tmp_path / "slow").unlink()
    service.client.post(f"/v1/jobs/{job_id}/resume").raise_for_status()
    assert_as_if_undisturbed(service, job_id, tmp_path)
