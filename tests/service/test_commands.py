"""The terminal's side of a service whose jobs stay in the queue."""

import json

import pytest

from gsbp_api.client import Client, ServiceError
from gsbp_ray.runs.storage import Storage
from harness.service import gsbp


@pytest.mark.full
def test_a_jobs_life_from_the_terminal(service, tmp_path):
    (spec := tmp_path / "spec.yaml").write_text("name: '[bold]=1+1 :smile:'")
    job_id = service.run("submit", spec).stdout.strip()
    assert "[bold]=1+1 :smile:" in service.run("list", "--state", "queued").stdout
    assert json.loads(service.run("stop", job_id, "--json").stdout)["state"] == "stopped"
    assert service.run("show", job_id, "--wait").returncode == 1
    resumed = json.loads(service.run("resume", job_id, "--workers", 3, "--json").stdout)
    assert (resumed["state"], resumed["spec"]["cluster"]["workers"]) == ("queued", 3)
    assert json.loads(service.run("list", "--name", "=1+1", "--json").stdout)[0]["id"] == job_id
    assert json.loads(service.run("logs", job_id, "--json").stdout) == {"log": ""}

    comparison_id = service.run("compare", spec, "--ratio", 50, "--no-wait").stdout.strip()
    shown = service.run("show", comparison_id).stdout
    assert "gsbp at 50x" in shown
    assert "0 of 6 runs" in shown
    assert "No verdict" in service.run("stop", comparison_id).stdout
    assert "0 of 6 runs have ended" in service.run("resume", comparison_id).stdout
    more = json.loads(service.run("add-seeds", comparison_id, "--count", 1, "--json").stdout)
    assert more["runs"] == 8
    service.run("export", comparison_id, "-o", tmp_path / "report.html")
    assert "gsbp at 50x" in (tmp_path / "report.html").read_text()
    service.client.post(f"/v1/comparisons/{comparison_id}/stop")
    assert "no verdict" in service.run("delete", more["entries"][0]["job_ids"][0]).stderr
    assert service.run("delete", comparison_id, "--with-jobs").returncode == 0


def test_a_followed_log_is_fetched_once(service):
    job_id = service.submit({})
    folder = Storage(str(service.home / "runs")).folder(job_id)
    folder.add_log("één\n")
    folder.add_log("two\n")
    received = []

    def on_text(text):
        received.append(text)
        if len(received) == 1:
            folder.add_log("three\n")
            service.run("stop", job_id)

    with Client(str(service.client.base_url)) as client:
        assert client.follow_logs(job_id, on_text).state == "stopped"
    assert received == ["één\ntwo\n", "three\n"]
    assert service.run("logs", job_id, "--follow").stdout == "één\ntwo\nthree\n"
    last = service.client.get(f"/v1/jobs/{job_id}/logs", params={"after": 2, "tail": 5})
    assert (last.text, last.headers["Log-Position"]) == ("three\n", "3")


def test_errors_take_one_line(service, no_ray, tmp_path):
    job_id = service.submit({})
    (spec := tmp_path / "spec.yaml").write_text("model: {name: 'theirs:net'}")
    for arguments, message in {
        ("show", "../../healthz"): "no such job or comparison",
        ("show", ""): "no such job or comparison",
        ("submit", spec): "model.name: the service was not started with --allow-module theirs",
        ("resume", job_id): "only a stopped or failed job can resume",
        ("export", job_id, "-o", tmp_path / "model"): "has exported no last model",
        ("list", "--state", "asleep"): "state.0: Input should be 'queued'",
        ("list", "--url", no_ray[1]): "cannot reach the service",
    }.items():
        done = service.run(*arguments)
        assert (done.returncode, len(done.stderr.splitlines())) == (2, 1), done.stderr
        assert message in done.stderr
    assert list(tmp_path.iterdir()) == [spec]


def test_the_doctor_tells_that_ray_is_out_of_reach(no_ray, tmp_path):
    done = gsbp("doctor", *no_ray, "--storage", tmp_path)
    assert (done.returncode, done.stdout[:9]) == (1, "FAIL  ray")
    assert list(tmp_path.iterdir()) == []


def test_the_client_pages_through_all_jobs_and_deletes(service):
    with Client(str(service.client.base_url)) as client:
        ids = [client.submit({"name": "from python"}).id for _ in range(55)]
        assert [job.id for job in client.jobs(name="from python")] == ids[::-1]
        with pytest.raises(ServiceError, match="stop it first") as refusal:
            client.delete(ids[0])
        assert refusal.value.status == 409
        client.stop(ids[0])
        client.delete(ids[0])
        assert len(list(client.jobs(name="from python"))) == 54
    assert not (service.home / "runs" / ids[0]).exists()
