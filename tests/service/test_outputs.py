"""What the service says of runs that it finds in its storage."""

import json
from pathlib import Path

import pytest
import safetensors.numpy

from gsbp_api.database import open_database
from gsbp_api.job_store import JobStore
from gsbp_ray.records.run import Progress, Result, Run, Status
from gsbp_ray.runs.launch import Launch
from gsbp_ray.runs.storage import Storage
from gsbp_ray.spec.job import JobSpec
from harness.records import metric
from harness.service import wait_until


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
