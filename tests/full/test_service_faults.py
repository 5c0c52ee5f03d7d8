"""The driver, the Ray head, the service and its database, each ended for real."""

import pytest

from gsbp_ray.runs.storage import Storage
from harness.service import gsbp, serve, wait_until
from tests.full.scenarios import (
    assert_as_if_undisturbed,
    await_new_checkpoint,
    steerable_spec,
)
from tests.support.processes import alive
from tests.support.servers import postgres, s3

pytestmark = pytest.mark.full

ALLOW = "--allow-module", "tests.full"


@pytest.mark.timeout(1200)  # six launches and four heads
def test_a_job_outlives_its_driver_its_head_and_its_service(tmp_path):
    (tmp_path / "slow").touch()
    with serve(tmp_path, *ALLOW) as service:
        cpus = service.client.get("/healthz").json()["resources"]["CPU"] // 2
        job_id = service.submit(steerable_spec(tmp_path, cpus_per_worker=cpus))
        waiting = service.submit({"training": {"max_steps": 2}})

        def outlives(title, notice):
            await_new_checkpoint(service, job_id)
            service.processes(title)[-1].kill()
            if title == "gcs_server":
                wait_until(lambda: service.client.get("/healthz").status_code == 503)
            wait_until(lambda: notice in (service.job(job_id)["notice"] or ""))

        outlives("gsbp_ray.cluster.driver", "killed by signal 9")
        outlives("gcs_server", "the Ray head was restarted")
        await_new_checkpoint(service, job_id)
        cluster = service.descendants()
        service.process.kill()
        wait_until(lambda: not alive(cluster), seconds=60)

    with serve(tmp_path, *ALLOW) as service:
        await_new_checkpoint(service, job_id)
        assert service.job(waiting)["state"] == "queued"
        (tmp_path / "slow validation").touch()
        wait_until((tmp_path / "validating").exists)

    cut_short = list(Storage(str(tmp_path / "runs")).folder(job_id).metrics.read())[-1]
    assert (cut_short.step % 22, cut_short.accuracy) == (0, None)
    (tmp_path / "slow").unlink()
    (tmp_path / "slow validation").unlink()
    for path in tmp_path.glob("jobs.db*"):
        path.unlink()
    with serve(tmp_path, *ALLOW) as service:
        wait_until(lambda: len(service.client.get("/v1/jobs").json()["items"]) == 2)
        assert_as_if_undisturbed(service, job_id, tmp_path)
        log = service.logs(job_id)
        assert f"Continuing from the checkpoint of step {cut_short.step}." in log
        assert log.count("Continuing from the checkpoint") == 4
        assert "The job stopped: the service was shut down" in log
        assert service.wait(waiting)["state"] == "succeeded"
        assert service.logs(waiting).count("Training resnet-mini") == 1


def test_s3_and_postgres(tmp_path):
    (tmp_path / "slow").touch()
    with (
        s3(tmp_path / "s3") as (storage, keys),
        postgres() as (database, pg_ctl),
        serve(tmp_path, *ALLOW, "--storage", storage, GSBP_DATABASE=database, **keys) as service,
    ):
        second = gsbp("serve", "--port", 0, "--home", tmp_path / "other", "--database", database)
        assert "another service is using the database" in second.stderr

        job_id = service.submit(steerable_spec(tmp_path))
        await_new_checkpoint(service, job_id)
        pg_ctl("stop", "-m", "immediate")
        assert service.client.get("/v1/jobs").status_code == 503
        wait_until(lambda: "database failed" in service.client.get("/healthz").text)
        pg_ctl("start")
        wait_until(lambda: service.client.get("/healthz").status_code == 200)
        second = gsbp("serve", "--port", 0, "--home", tmp_path / "other", "--database", database)
        assert "another service is using the database" in second.stderr

        assert service.run("stop", job_id, "--wait").returncode == 0
        (tmp_path / "slow").unlink()
        assert service.run("resume", job_id).returncode == 0
        assert_as_if_undisturbed(service, job_id, tmp_path)
        assert "Continuing from the checkpoint" in service.logs(job_id)
        assert service.client.delete(f"/v1/jobs/{job_id}").status_code == 204
    assert not (tmp_path / "runs").exists()
    assert "pa55word" not in (tmp_path / "serve.log").read_text()
