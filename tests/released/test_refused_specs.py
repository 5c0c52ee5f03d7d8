"""Stored jobs that today's rules refuse still open, and only running them fails."""

import json
import shutil
import sqlite3
from contextlib import closing

import pytest

from gsbp_api.client import Client, ServiceError
from gsbp_ray.runs.launch import Launch
from gsbp_ray.runs.storage import Storage
from harness.service import wait_until
from tests.released.answers import answer, serve_without_ray
from tests.released.conftest import unpack

PROBLEMS = "data.shuffle: unknown field", "cluster.max_failures: Input should be less than"
FOUND, MISTYPED, LATER = (f"20200101-000000-00000{n}" for n in range(3))


def _outdated(spec):
    """With a field, an option and a method that are gone, and beyond a limit."""
    compression = spec["compression"]
    if compression["method"] == "gsbp":
        compression["options"]["gone"] = True
    elif compression["method"] == "topk":
        compression["method"] = "bottomk"
    spec["data"]["shuffle"] = False
    spec["cluster"]["max_failures"] = 500
    return spec


def _edit(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


@pytest.fixture(scope="module")
def service(release, jobs, tmp_path_factory):
    home = unpack(release, tmp_path_factory.mktemp("refused")) / "home"
    for path in home.glob("runs/*/run.json"):
        _edit(path, lambda run: run | {"spec": _outdated(run["spec"])})
    with closing(sqlite3.connect(home / "jobs.db")) as database, database:
        for job_id, text in database.execute("SELECT id, spec FROM jobs").fetchall():
            spec = json.dumps(_outdated(json.loads(text)))
            database.execute("UPDATE jobs SET spec = ? WHERE id = ?", [spec, job_id])
        request = json.loads(database.execute("SELECT request FROM comparisons").fetchone()[0])
        request |= {"spec": _outdated(request["spec"]), "patience": 3}
        for variant in request.get("also", []):
            variant["options"]["gone"] = True
        database.execute("UPDATE comparisons SET request = ?", [json.dumps(request)])
    changes = {
        MISTYPED: lambda run: run | {"spec": run["spec"] | {"cluster": {"workers": "many"}}},
        LATER: lambda run: run | {"format": 99},
        FOUND: lambda run: run,
    }
    for run_id, change in changes.items():
        shutil.copytree(home / "runs" / jobs["finished"], home / "runs" / run_id)
        _edit(home / "runs" / run_id / "run.json", change)
    with serve_without_ray(home) as service:
        wait_until(lambda: answer(service, f"/v1/jobs/{FOUND}").get("state") == "succeeded", 60)
        yield service


def test_every_job_is_listed_with_its_spec_as_it_was_stored(service, jobs):
    listed = {job["id"]: job for job in answer(service, "/v1/jobs")["items"]}
    assert listed.keys() == {FOUND, *(job["id"] for job in jobs["answers"]["/v1/jobs"]["items"])}
    assert {job["spec"]["data"]["shuffle"] for job in listed.values()} == {False}
    assert "bottomk" in {job["spec"]["compression"]["method"] for job in listed.values()}
    printed = service.run("list")
    assert (printed.returncode, jobs["finished"] in printed.stdout) == (0, True), printed.stderr


def test_an_unreadable_run_is_left_out_with_its_cause(service):
    log = service.home / "serve.log"
    wait_until(lambda: f"{LATER}/run.json has format 99" in log.read_text(), 30)
    assert f"{MISTYPED}/run.json is damaged" in log.read_text()


def test_logs_models_and_metrics_are_served(service, jobs):
    path = f"/v1/jobs/{jobs['finished']}"
    for output in ("logs", "model"):
        assert answer(service, f"{path}/{output}") == jobs["answers"][f"{path}/{output}"]
    assert service.metrics(jobs["finished"])[-1]["step"] == 2 * jobs["halfway"]


def test_a_queued_job_fails_and_says_why(service, jobs):
    job = service.wait(jobs["requests"][-1]["id"], seconds=30)
    assert (job["state"], job["cause"]) == ("failed", "job_error")
    assert all(problem in job["reason"] for problem in PROBLEMS)
    assert "gsbp has no option 'gone'" in job["reason"]


def test_a_refused_resume_changes_nothing(service, jobs):
    job_id = jobs["stopped"]["gsbp-2"]

    def files():
        found = (service.home / "runs" / job_id).rglob("*")
        return {path: path.read_bytes() for path in found if path.is_file()}

    before = files(), service.job(job_id)
    response = service.client.post(f"/v1/jobs/{job_id}/resume", json={"workers": 3})
    assert response.status_code == 409
    assert all(problem in response.json()["detail"] for problem in PROBLEMS)
    assert (files(), service.job(job_id)) == before


def test_an_unknown_field_is_never_dropped_in_silence(service, jobs, tmp_path):
    with Client(str(service.client.base_url)) as client:
        job = client.job(jobs["stopped"]["dense-2"])
        with pytest.raises(ServiceError, match="shuffle"):
            client.submit(job.spec)
    shutil.copytree(service.home / "runs" / job.id, tmp_path / job.id)
    Launch.latest(Storage(str(tmp_path)).folder(job.id)).next()
    run = json.loads((tmp_path / job.id / "run.json").read_text())
    assert (run["launch"], run["spec"]["data"]["shuffle"]) == (1, False)


def test_a_comparison_keeps_its_figures_and_runs_no_more(service, jobs):
    (head,) = answer(service, "/v1/comparisons")["items"]
    path = f"/v1/comparisons/{head['id']}"
    with Client(str(service.client.base_url)) as client:
        comparison = client.comparison(head["id"])
    means = [entry["score"]["mean"] for entry in jobs["answers"][path]["entries"]]
    assert [entry.score.mean for entry in comparison.entries] == means
    assert comparison.recommendation is None
    assert "patience: unknown field" in comparison.verdict
    assert "patience: 3" in service.client.get(f"{path}/report").raise_for_status().text
    for action in ("resume", "seeds"):
        response = service.client.post(f"{path}/{action}")
        assert (response.status_code, PROBLEMS[0] in response.text) == (409, True)


def test_a_cause_of_another_release_reads_as_none(service, jobs):
    with closing(sqlite3.connect(service.home / "jobs.db", timeout=30)) as database, database:
        database.execute("UPDATE jobs SET cause = 'eclipse' WHERE id = ?", [jobs["finished"]])
    assert service.job(jobs["finished"])["cause"] is None
