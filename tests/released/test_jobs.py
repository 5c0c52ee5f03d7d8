"""The released service's database, run folders and exported models open whole."""

import json
import re
import shutil

import pytest
import safetensors.torch
import torch

from gsbp_api.client import Client, ServiceError
from harness.local_run import continue_locally, create_run, load_model
from harness.service import gsbp, wait_until
from tests.released.answers import answer, differences

pytestmark = pytest.mark.usefixtures("first_answers")
# The release's intervals ignored the size of the evaluation set, and its verdicts quoted them.
CORRECTED = re.compile(r"\./v1/comparisons/[^.]*\.(verdict|entries\[\d\]\.\w+\.margin) was ")


def test_the_service_answers_as_the_released_one_did(jobs, first_answers):
    states = {job["state"] for job in first_answers["/v1/jobs"]["items"]}
    assert states == {"queued", "starting", "running", "succeeded", "failed", "stopped"}
    found = differences(jobs["answers"], first_answers)
    assert [text for text in found if not CORRECTED.match(text)] == []


def test_an_old_comparison_keeps_its_verdict_with_wider_intervals(jobs, first_answers):
    for path, then in jobs["answers"].items():
        if "verdict" in then:
            now = first_answers[path]
            assert now["verdict"].partition(" times")[0] == then["verdict"].partition(" times")[0]
            for old, new in zip(then["entries"], now["entries"], strict=True):
                assert new["score"]["margin"] > old["score"]["margin"]


def test_an_old_job_is_found_by_its_name(service):
    assert len(service.named("COMPARED: ")) == 4


def test_only_new_keys_pass_for_the_same_answer():
    then = {"items": [{"loss": 0.5}]}
    assert not list(differences(then, {"items": [{"loss": 0.5, "new": 1}], "new": 1}))
    for items in ([], [{}], [{"loss": 0.5000001}], [{"loss": None}], [{"loss": 0.5}] * 2):
        assert list(differences(then, {"items": items}))


def test_idempotency_keys_still_name_what_they_made(service, jobs):
    for request in jobs["requests"]:
        path, headers = request["path"], {"Idempotency-Key": request["key"]}
        repeat = service.client.post(path, json=request["body"], headers=headers)
        assert repeat.raise_for_status().json()["id"] == request["id"]
        assert service.client.post(path, json={}, headers=headers).status_code == 409


def test_the_client_reads_an_old_job(service, jobs, monkeypatch):
    monkeypatch.setenv("GSBP_URL", str(service.client.base_url))
    with Client() as client:
        assert client.url == str(service.client.base_url)
        assert client.wait(jobs["finished"]).state == "succeeded"
        assert client.metrics(jobs["finished"])[-1].step == 2 * jobs["halfway"]
        with pytest.raises(ServiceError) as refusal:
            client.resume(jobs["finished"])
    assert refusal.value.status == 409


def test_a_run_folder_opens_without_its_row_in_the_database(service, stored, jobs):
    old_id, new_id = jobs["finished"], "20200101-000000-abcdef"
    shutil.copytree(stored / "home" / "runs" / old_id, service.home / "arriving")
    (service.home / "arriving").rename(service.home / "runs" / new_id)
    wait_until(lambda: answer(service, f"/v1/jobs/{new_id}").get("state") == "succeeded", 60)
    then = jobs["answers"][f"/v1/jobs/{old_id}"] | {"id": new_id}
    assert list(differences(then, service.job(new_id))) == []


def _resumed(service, job_id, storage, **changes):
    """The service prepares the run's folder. Plain processes then stand in for Ray's workers."""
    response = service.client.post(f"/v1/jobs/{job_id}/resume", json=changes)
    assert response.raise_for_status().json()["state"] == "queued"
    folder = create_run(storage)
    shutil.copytree(service.home / "runs" / job_id, folder.path, dirs_exist_ok=True)
    service.client.post(f"/v1/jobs/{job_id}/stop").raise_for_status()
    return continue_locally(folder)


def _metrics_after_the_stop(folder, jobs, job_id):
    """The records from before must be the stored ones: their times show a run that began anew."""
    before = jobs["answers"][f"/v1/jobs/{job_id}/metrics"]["items"]
    metrics = [metric.model_dump(mode="json") for metric in folder.metrics.read()]
    assert list(differences(before, metrics[: len(before)])) == []
    assert (before[-1]["step"], metrics[-1]["step"]) == (jobs["halfway"], 2 * jobs["halfway"])
    return before, metrics[len(before) :]


@pytest.mark.parametrize("name", ["gsbp-2", "gsbp-7", "dense-2"])
def test_a_stopped_job_ends_with_the_released_weights(service, stored, jobs, tmp_path, name):
    job_id = jobs["stopped"][name]
    workers = jobs["answers"][f"/v1/jobs/{job_id}"]["spec"]["cluster"]["workers"]
    folder = _resumed(service, job_id, tmp_path, workers=workers)
    _metrics_after_the_stop(folder, jobs, job_id)
    expected = safetensors.torch.load_file(stored / f"{name}.safetensors")
    torch.testing.assert_close(load_model(folder), expected, rtol=0, atol=0)


@pytest.mark.parametrize(("name", "workers"), [("gsbp-2", 3), ("gsbp-7", 2), ("dense-2", 1)])
def test_a_stopped_job_resumes_with_other_workers(service, jobs, tmp_path, name, workers):
    job_id = jobs["stopped"][name]
    folder = _resumed(service, job_id, tmp_path, workers=workers)
    before, after = _metrics_after_the_stop(folder, jobs, job_id)
    assert len(after[0]["worker_ms"]) == workers
    # With new weights, the loss would be back where it began.
    assert after[0]["loss"] < (before[0]["loss"] + before[-1]["loss"]) / 2


def test_an_exported_model_predicts_the_same(stored):
    folder = stored / "export"
    images = sorted(folder.glob("*.png"))
    printed = gsbp("predict", folder / "model.safetensors", *images, "--top", 3, "--json")
    assert printed.returncode == 0, printed.stderr
    expected = json.loads((folder / "expected.json").read_text())
    for then, now in zip(expected, json.loads(printed.stdout), strict=True):
        assert [p["class"] for p in now["predictions"]] == [p["class"] for p in then]
        # Convolutions round differently on each processor.
        scores = pytest.approx([p["score"] for p in then], abs=1e-4)
        assert [p["score"] for p in now["predictions"]] == scores
