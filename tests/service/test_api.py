"""The routes, on a real service whose Ray is out of reach: so jobs stay in the queue."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from prometheus_client.parser import text_string_to_metric_families

from gsbp_api import job_store
from gsbp_api.comparisons import store as comparisons
from gsbp_api.comparisons.request import ComparisonRequest
from gsbp_api.database import Base, open_database
from gsbp_ray.records.run import Heartbeat, Progress, Result, Run, Status
from gsbp_ray.runs.launch import Launch
from gsbp_ray.runs.storage import Storage
from gsbp_ray.spec.job import JobSpec
from harness.service import gsbp, serve, wait_until


def test_an_empty_spec_is_accepted_and_waits_for_ray(service):
    response = service.client.post("/v1/jobs", json={})
    job = response.json()
    assert (response.status_code, job["state"]) == (201, "queued")
    assert response.headers["location"] == f"/v1/jobs/{job['id']}"
    assert job["spec"] == JobSpec().model_dump()
    assert "cannot reach Ray" in wait_until(lambda: service.job(job["id"])["reason"])
    assert (service.metrics(job["id"]), service.logs(job["id"])) == ([], "")
    assert service.client.get(f"/v1/jobs/{job['id']}/model").status_code == 404


def test_health_tells_that_ray_is_gone(service):
    response = service.client.get("/healthz")
    assert (response.status_code, response.json()["status"]) == (503, "degraded")


@pytest.mark.parametrize(
    ("body", "place"),
    [
        ('{"training": {"epochs": 0}}', ["training", "epochs"]),
        ('{"cluster": {"min_workers": 3}}', ["cluster", "min_workers"]),
        ('{"cluster": {"min_workers": 1}, "compression": {"workers_per_replica": 2}}', ["cluster"]),
        ('{"compresion": {}}', ["compresion"]),
        ('{"optimizer": {"lr": NaN}}', ["optimizer", "lr"]),
        ('{"model": {"name": "resnet17"}}', ["model", "name"]),
        ('{"name": "\\ud800"}', ["name"]),
        ('{"compression": {"method": "ours_too:Method"}}', ["compression", "method"]),
        ('{"data": {"name": "image_folder", "path": "../outside"}}', ["data", "path"]),
        ('{"model": {"weights": "/etc/passwd"}}', ["model", "weights"]),
        ('{"training": {"loss": "os:getcwd"}}', ["training", "loss"]),
        ("[]", []),
        ("{", []),
        ("[" * 50_000, []),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_invalid_spec_gets_422_naming_the_field(service, body, place):
    response = service.client.post("/v1/jobs", content=body)
    assert response.status_code == 422
    assert response.json()["detail"][0]["loc"] == ["body", *place]


def test_a_large_body_is_refused(service):
    assert service.client.post("/v1/jobs", json={"name": "x" * 100_000}).status_code == 413


def test_yaml_and_an_allowed_module(service):
    content = "optimizer: {lr: 1e-3}\ncompression: {method: 'ours.methods:Method'}"
    headers = {"content-type": "application/yaml"}
    response = service.client.post("/v1/jobs", content=content, headers=headers)
    assert response.json()["spec"]["optimizer"]["lr"] == 0.001


def test_the_list_is_paged_and_filtered(service):
    ids = [service.submit({"name": f"100%_paged {index}"}) for index in range(5)]
    service.submit({"name": "100 decoy paged"})
    service.client.post(f"/v1/jobs/{ids[1]}/stop")
    parameters, pages = {"name": "100%_PAGED", "limit": 2}, []
    while parameters.get("cursor", True):
        page = service.client.get("/v1/jobs", params=parameters).json()
        pages.append([job["id"] for job in page["items"]])
        parameters["cursor"] = page["next"]
    assert pages == [[ids[4], ids[3]], [ids[2], ids[1]], [ids[0]]]
    stopped = service.client.get("/v1/jobs", params={"name": "paged", "state": "stopped"}).json()
    assert [job["id"] for job in stopped["items"]] == [ids[1]]


def test_a_retried_post_makes_one_job(service):
    def post(name):
        return service.client.post(
            "/v1/jobs", json={"name": name}, headers={"Idempotency-Key": "k"}
        )

    with ThreadPoolExecutor(8) as pool:
        assert len({response.json()["id"] for response in pool.map(post, ["retried"] * 8)}) == 1
    assert len(service.named("retried")) == 1
    assert post("another").status_code == 409


@pytest.mark.parametrize("tail", ["", "%00", "/metrics", "/logs", "/model", "/events"])
def test_an_unknown_job_is_404(service, tail):
    assert service.client.get(f"/v1/jobs/nothing{tail}").status_code == 404


def test_runs_in_the_storage_are_found_and_a_damaged_one_hinders_no_other(service):
    storage = Storage(str(service.home / "runs"))
    (service.home / "runs/20200101-000000-000000").mkdir(parents=True)
    (service.home / "runs/20200101-000000-000000/run.json").write_text("{")
    run = Run(spec=JobSpec(name="found", cluster={"storage_timeout_s": 1}))
    damaged, sound = storage.create(run), storage.create(run)
    damaged.files.write("launches/0000/result.json", b"{")
    Launch(sound, run).write_result(Result(state="succeeded"))
    wait_until(lambda: len(service.named("found")) == 2)
    assert "is damaged" in service.wait(damaged.id)["reason"]
    assert service.wait(sound.id)["state"] == "succeeded"
    assert service.client.post(f"/v1/jobs/{sound.id}/stop").status_code == 409


@pytest.mark.parametrize("name", ["status.json", "launches/0000/heartbeat.json", "run.json"])
def test_a_file_that_is_cut_short_for_a_while_does_not_end_a_job(service, name):
    storage = Storage(str(service.home / "runs"))
    run = Run(spec=JobSpec(name=name))
    cut, later = storage.create(run), storage.create(run)

    def reaches(folder, step):
        Launch(folder, run).write_heartbeat(Heartbeat())
        folder.write_status(Status(launch=0, progress=Progress(step=step, total_steps=9)))
        wait_until(lambda: len(service.named(name)) == 2)
        wait_until(lambda: service.job(folder.id)["progress"]["step"] == step, seconds=30)

    reaches(cut, 1)
    cut.files.write(name, cut.files.read(name)[:20])
    for step in (1, 2, 3):  # by then, the service has been through all the jobs again
        reaches(later, step)
    assert service.job(cut.id)["state"] == "running"
    cut.write_run(run)
    reaches(cut, 2)
    for folder in cut, later:
        Launch(folder, run).write_result(Result(state="succeeded"))
        assert service.wait(folder.id)["state"] == "succeeded"
    assert service.client.get(f"/v1/jobs/{cut.id}/events").headers["x-accel-buffering"] == "no"


def running_elsewhere(service, name):
    run = Run(spec=JobSpec(name=name))
    launch = Launch(Storage(str(service.home / "runs")).create(run), run)
    launch.write_heartbeat(Heartbeat())
    launch.folder.write_status(Status())
    wait_until(lambda: service.named(name))
    assert not service.wait(launch.folder.id, ["running"])["stopping"]
    return launch


def test_a_stop_is_kept_while_the_folder_is_away_and_reaches_it_later(service, tmp_path):
    launch = running_elsewhere(service, "away")
    folder = launch.folder
    away = Path(folder.path).rename(tmp_path / "away")
    job = service.client.post(f"/v1/jobs/{folder.id}/stop").json()
    assert (job["state"], job["stopping"]) == ("running", True)
    wait_until(lambda: service.job(folder.id)["cause"] == "damaged", 60)
    away.rename(folder.path)
    assert wait_until(folder.read_stop, 60) == "requested"
    launch.write_result(Result(state="stopped"))
    job = service.wait(folder.id)
    assert (job["cause"], job["stopping"]) == ("requested", False)


def test_a_forced_stop_needs_no_folder_and_a_plain_one_does_not_weaken_it(service, tmp_path):
    folder = running_elsewhere(service, "gone").folder
    Path(folder.path).rename(tmp_path / "gone")
    for query in ("?force=true", ""):
        service.client.post(f"/v1/jobs/{folder.id}/stop{query}").raise_for_status()
    job = service.wait(folder.id)
    assert (job["state"], job["cause"], job["stopping"]) == ("stopped", "forced", False)


def test_a_lost_database_gets_back_its_own_queue_and_no_other_services(tmp_path, no_ray):
    with serve(tmp_path, *no_ray) as service:
        first, stopped, second = (service.submit({"name": "ours"}) for _ in range(3))
        service.client.post(f"/v1/jobs/{stopped}/stop")
    foreign = Storage(str(tmp_path / "runs")).create(Run(spec=JobSpec(), queued_by="another"))
    for path in tmp_path.glob("jobs.db*"):
        path.unlink()
    with serve(tmp_path, *no_ray) as service:
        assert len(service.client.get("/v1/jobs").json()["items"]) == 4
        assert service.wait(stopped)["state"] == "stopped"
        states = [service.job(job_id)["state"] for job_id in (first, second, foreign.id)]
        assert states == ["queued", "queued", "starting"]


@pytest.mark.parametrize(
    "headers",
    [{"host": "site.example"}, {"origin": "http://site.example"}, {"sec-fetch-site": "cross-site"}],
)
def test_web_pages_cannot_reach_a_loopback_service(service, headers):
    assert service.client.post("/v1/jobs", json={}, headers=headers).status_code == 403


def test_the_openapi_document_describes_the_spec(service):
    document = service.client.get("/openapi.json").json()
    body = document["paths"]["/v1/jobs"]["post"]["requestBody"]["content"]["application/json"]
    name = body["schema"]["$ref"].rpartition("/")[2]
    assert "compression" in document["components"]["schemas"][name]["properties"]


def test_a_token_guards_the_jobs_and_they_outlive_a_restart(tmp_path, no_ray):
    with serve(tmp_path, *no_ray) as first:
        job_id = first.submit({"name": "<b>kept</b>"})
    with serve(tmp_path, *no_ray, GSBP_TOKEN="s3cret") as second:
        for token in ("", "Bearer wrong"):
            assert (
                second.client.get("/v1/jobs", headers={"authorization": token}).status_code == 401
            )
        for path in ("/", "/metrics", "/dashboard/choices"):
            assert second.client.get(path).status_code == 401
        assert "set GSBP_TOKEN" in second.run("list").stderr
        second.client.post("/dashboard/session", headers={"authorization": "Bearer s3cret"})
        assert second.job(job_id)["name"] == "<b>kept</b>"  # by the cookie
        foreign = {"origin": "http://127.0.0.1:1"}
        assert second.client.post("/v1/jobs", json={}, headers=foreign).status_code == 403
        assert second.client.post("/dashboard/session").status_code == 401
        copied = {"cookie": f"gsbp_session={second.client.cookies['gsbp_session']}"}
        second.client.delete("/dashboard/session").raise_for_status()
        assert second.client.get("/v1/jobs", headers=copied).status_code == 401
    assert "s3cret" not in (tmp_path / "serve.log").read_text()


@pytest.mark.full
def test_what_cannot_work_is_refused_in_one_line(service, no_ray, tmp_path):
    (tmp_path / "spec.json").write_text("{}")
    train = "train", tmp_path / "spec.json", "--storage", tmp_path / "runs"
    for arguments, message in {
        ("serve", "--host", "0.0.0.0"): "needs a token",
        ("serve", "--port", service.client.base_url.port): "cannot listen",
        ("serve", "--port", 0, *service.flags): "another service is using",
        ("serve", "--port", 0, "--database", "mysql://me:pw@db"): "expected postgresql://",
        ("train", tmp_path / "none.yaml"): "No such file",
        (*train, *no_ray): "cannot reach Ray",
        (*train, "--ray-address", "ray://head:10001"): "dashboard address",
    }.items():
        done = gsbp(*arguments, GSBP_HOME=str(tmp_path))
        assert (done.returncode, len(done.stderr.splitlines())) == (2, 1), done.stderr
        assert message in done.stderr
    assert not (tmp_path / "runs").exists()


def test_a_full_queue_refuses_a_whole_comparison(tmp_path, monkeypatch):
    monkeypatch.setattr(job_store, "MAX_QUEUE_LENGTH", 5)
    with open_database(tmp_path) as (engine, _):
        store = job_store.JobStore(engine, Storage(str(tmp_path / "runs")), "ours")
        with pytest.raises(job_store.QueueFullError):
            comparisons.accept(store, ComparisonRequest(), None, None)
        assert (store.ids(), store.storage.run_ids()) == (set(), [])


def test_a_search_forgives_case_spaces_and_accents_and_takes_an_id(service):
    job_id = service.submit({"name": "Étude  in Straße"})
    for text in ("étude in ", "\tE\u0301TUDE IN STRASSE\n", job_id, f" {job_id[-6:]}"):
        assert [job["id"] for job in service.named(text)] == [job_id]
    assert service.named("étude\0x") == []


def test_remote_code_and_model_folders_are_for_the_operator_to_allow(service):
    def refusal(**model):
        spec = {"model": model, "data": {"name": "text", "path": "a.txt"}}
        return service.client.post("/v1/jobs", json=spec).json().get("detail")

    assert refusal(name="hf:some/model") is None
    assert refusal(name="hf:trusted/model", trust_remote_code=True) is None
    assert "--allow-remote-code some/model" in str(
        refusal(name="hf:some/model", trust_remote_code=True)
    )
    assert "outside the data roots" in str(refusal(name="hf:/models/gpt2"))


def test_prometheus_counts_the_jobs(service):
    def gauges():
        families = text_string_to_metric_families(service.client.get("/metrics").text)
        return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}

    before = gauges()
    service.submit({})
    assert gauges()["gsbp_jobs", "queued"] == before["gsbp_jobs", "queued"] + 1
    assert before["gsbp_healthy",] == 0


def test_the_migrations_make_the_schema_that_the_code_expects(tmp_path):
    with open_database(tmp_path) as (engine, _), engine.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), Base.metadata) == []


@pytest.mark.parametrize(
    ("module", "absent"),
    [
        ("gsbp_ray.cli.serve", "torch"),
        ("gsbp_ray.cli.main", "pydantic"),
        ("gsbp_ray.compression.frontends.ddp_hook", "ray"),
    ],
)
def test_imports_stay_light(module, absent):
    check = f"import sys, {module}; print({absent!r} in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", check], text=True) == "False\n"
