"""What the service says of runs that it finds in its storage."""

import csv
import json
import re
from contextlib import ExitStack
from pathlib import Path

import pytest
import safetensors.numpy

from gsbp_api.client import Client
from gsbp_api.database import open_database
from gsbp_api.job_store import JobStore
from gsbp_ray.records.run import Heartbeat, Progress, Result, Run, Status, Summary
from gsbp_ray.runs.launch import Launch
from gsbp_ray.runs.storage import Storage
from gsbp_ray.spec.job import JobSpec
from harness.records import metric
from harness.service import wait_until
from tests.support.servers import postgres


def stopped_run(storage):
    launch = Launch(storage.create(run := Run(spec=JobSpec())), run)
    for steps in range(1, 1500), range(1500, 1510):
        launch.folder.metrics.add(0, list(map(metric, steps)))
    launch.folder.write_status(Status(progress=Progress(step=310, total_steps=900, eta_s=5)))
    launch.write_result(Result(state="stopped"))
    return launch.folder


@pytest.fixture
def folder(service):
    made = stopped_run(Storage(str(service.home / "runs")))
    wait_until(lambda: service.client.get(f"/v1/jobs/{made.id}").is_success)
    service.wait(made.id)
    return made


def test_a_finished_run_is_never_listed_as_starting(tmp_path):
    with open_database(tmp_path) as (engine, _):
        store = JobStore(engine, Storage(str(tmp_path / "runs")), None)
        store.adopt(folder := stopped_run(store.storage))
        job = store.get(folder.id)
    assert (job.state, job.progress) == ("stopped", Progress(step=310, total_steps=900))


@pytest.mark.parametrize("kind", ["sqlite", pytest.param("pg", marks=pytest.mark.full)])
def test_a_summary_that_an_early_release_indexed_gains_its_other_bytes(tmp_path, kind):
    counts = {"dense_bytes": 10**12, "bytes_sent": 10**10}
    with ExitStack() as stack:
        address = stack.enter_context(postgres())[0] if kind == "pg" else None
        engine, _ = stack.enter_context(open_database(tmp_path, address))
        store = JobStore(engine, Storage(str(tmp_path / "runs")), None)
        store.adopt(folder := stopped_run(store.storage))
        folder.metrics.add(0, [metric(1510, **counts, other_bytes=4 * 10**10)])
        folder.write_status(Status(progress=Progress(step=1510), summary=Summary(**counts)))
        for indexed in counts, counts | {"other_bytes": None}:
            store.change(folder.id, "stopped", summary=indexed)
            store.complete_summaries()
            assert store.get(folder.id).summary.overall_ratio == 20


def test_the_ratio_of_all_bytes_is_in_every_answer_and_shown_first(service):
    counts = {"dense_bytes": 10**10, "bytes_sent": 10**8, "compression_ratio": 100}
    run = Run(spec=JobSpec(name="two ratios"), is_reported=True)
    launch = Launch(folder := Storage(str(service.home / "runs")).create(run), run)
    folder.metrics.add(0, [metric(9), metric(10, **counts, other_bytes=3 * 10**9 + 25 * 10**6)])
    # As an early release wrote it, without `other_bytes`.
    folder.write_status(Status(progress=Progress(step=10), summary=Summary(**counts)))
    launch.write_heartbeat(Heartbeat())
    wait_until(lambda: service.named("two ratios"))
    assert service.wait(folder.id, ["running"])["summary"]["overall_ratio"] == 3.2
    gauge = f'gsbp_job_overall_ratio{{id="{folder.id}",name="two ratios"}} 3.2'
    assert gauge in service.client.get("/metrics").text
    launch.write_result(Result(state="succeeded"))

    with Client(str(service.client.base_url)) as client:
        assert client.wait(folder.id).summary.overall_ratio == 3.2
        assert [each.overall_ratio for each in client.metrics(folder.id)] == [None, 3.2]
    table = service.client.get(f"/v1/jobs/{folder.id}/metrics?format=csv").text.splitlines()
    assert [row[-1] for row in csv.reader(table)] == ["overall_ratio", "", "3.2"]
    assert re.search(r"3\.2x +100\.0x", service.run("list", "--name", "two ratios").stdout)
    shown = service.run("show", folder.id, "--wait")
    assert re.search(r"all bytes\W+3\.2x\W+of the steps alone\W+100\.0x", shown.stdout)
    assert "ratio 3.2x (steps alone 100.0x)" in shown.stderr


def test_each_model_has_its_own_step_and_score(service, folder, tmp_path):
    def models():
        return service.client.get(f"/v1/jobs/{folder.id}/models").json()

    assert models() == {"items": [], "checkpoint_step": None}
    folder.write_model(safetensors.numpy.save({}, {"step": "300", "score": "0.994"}), "best")
    assert models()["items"] == [{"which": "best", "step": 300, "score": 0.994}]
    assert "Its best model is of step 300" in service.run("export", folder.id).stderr
    folder.write_model(safetensors.numpy.save({}, {"step": "70", "score": "0.978"}))
    done = service.run("export", folder.id, "-o", tmp_path / "model.safetensors")
    assert "of step 70 (accuracy 97.8%), and the job is at step 310" in done.stderr


@pytest.mark.parametrize("kept", [0, 100, "whole lines"])
def test_a_cut_chunk_gives_an_error_and_never_half_a_download(service, folder, kept):
    path, chunk = f"/v1/jobs/{folder.id}/metrics", max(Path(folder.path, "metrics").iterdir())
    content = chunk.read_bytes()
    chunk.write_bytes(content[: kept if isinstance(kept, int) else content.index(b"\n") + 1])
    for form in "json", "csv":
        answer = service.client.get(path, params={"format": form})
        assert (answer.status_code, chunk.name in answer.json()["detail"]) == (503, True)
    chunk.unlink()
    assert len(json.loads(service.client.get(path).content)["items"]) == 1499
