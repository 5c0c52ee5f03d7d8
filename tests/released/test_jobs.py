"""Each released service's database, run folders and exported models open whole."""

import json
import re
import shutil
import sqlite3
from contextlib import closing

import pytest
import safetensors.torch
import torch

from gsbp_api.client import Client, ServiceError
from gsbp_api.comparisons.request import ComparisonRequest
from gsbp_ray.spec.fields import Section
from gsbp_ray.spec.job import JobSpec
from gsbp_ray.spec.stored import unchecked
from harness.local_run import continue_locally, create_run, load_model
from harness.service import gsbp, wait_until
from tests.released.answers import answer, differences
from tests.released.conftest import RELEASES, of_release
from tests.released.workload import CLASSES, RoundedLinear, noisy_patterns, squared_error

# Verdicts are not stored. These releases' ignored how uncertain the speed was, and fbc7a37's
# intervals ignored the size of the evaluation set.
_JUDGED = r"verdict|recommendation\.(text|more_seeds)"
CORRECTED = {
    release: re.compile(rf"\./v1/comparisons/[^.]*\.({fields}) was ")
    for release, fields in {
        "fbc7a37": rf"{_JUDGED}|entries\[\d\]\.\w+\.margin",
        "e02dd01": _JUDGED,
    }.items()
}
# A projected time to the target left out the bytes outside the steps, and so may a verdict's.
PROJECTED = re.compile(
    r"\./v1/comparisons/[^.]*\?bandwidth_mbit=\d+\."
    r"(\S*time_to_target_s|verdict|recommendation\.text) was "
)
# A sentence that verdicts have gained since. The rest must be as it was.
RATIOS = re.compile(r" The ratio of .*? for the steps alone\.")


def test_the_service_answers_as_the_released_one_did(release, jobs, first_answers):
    states = {job["state"] for job in first_answers["/v1/jobs"]["items"]}
    assert states == {"queued", "starting", "running", "succeeded", "failed", "stopped"}
    found = differences(jobs["answers"], json.loads(RATIOS.sub("", json.dumps(first_answers))))
    found = [text for text in found if not PROJECTED.match(text)]
    corrected = CORRECTED.get(release)
    assert [text for text in found if not (corrected and corrected.match(text))] == []


@pytest.mark.parametrize("release", [of_release("fbc7a37")], indirect=True)
def test_an_old_comparison_keeps_its_verdict_with_wider_intervals(jobs, first_answers):
    for path, then in jobs["answers"].items():
        if "verdict" in then:
            now = first_answers[path]
            assert now["verdict"].partition(" is ")[0] == then["verdict"].partition(" is ")[0]
            for old, new in zip(then["entries"], now["entries"], strict=True):
                assert new["score"]["margin"] > old["score"]["margin"]


def test_old_runs_have_the_ratio_of_all_bytes(service, first_answers):
    jobs = [job for job in first_answers["/v1/jobs"]["items"] if job["summary"]["bytes_sent"]]
    assert jobs
    for job in jobs:
        last = service.metrics(job["id"])[-1]
        expected = last["dense_bytes"] / (last["bytes_sent"] + last["other_bytes"])
        assert job["summary"]["overall_ratio"] == last["overall_ratio"] == expected
    entries = [e for each in first_answers.values() if "verdict" in each for e in each["entries"]]
    assert entries
    assert all(0 < entry["overall_ratio"] < entry["compression_ratio"] for entry in entries)


def test_an_old_job_is_found_by_its_name(service, jobs):
    names = [job["name"] for job in jobs["answers"]["/v1/jobs"]["items"]]
    compared = [name for name in names if name.startswith("compared: ")]
    assert [job["name"] for job in service.named("COMPARED: ")] == compared != []


def test_no_field_of_a_stored_spec_is_left_to_a_live_default(release, stored_by):
    """If this fails for a new field, `upgrades.py` lacks its entry."""
    with closing(sqlite3.connect(stored_by(release) / "home" / "jobs.db")) as database:
        specs = [json.loads(text) for (text,) in database.execute("SELECT spec FROM jobs")]
        (request,) = database.execute("SELECT request FROM comparisons").fetchone()
    sections = [unchecked(JobSpec, spec, "spec") for spec in specs]
    sections.append(unchecked(ComparisonRequest, json.loads(request), "request"))
    for section in sections:
        assert section.model_fields_set == set(type(section).model_fields)
        for _, value in section:
            parts = value if isinstance(value, list) else [value]
            sections += [part for part in parts if isinstance(part, Section)]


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


def test_a_run_folder_opens_without_its_row_in_the_database(service, release, stored_by, jobs):
    old_id, new_id = jobs["finished"], "20200101-000000-abcdef"
    shutil.copytree(stored_by(release) / "home" / "runs" / old_id, service.home / "arriving")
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


def _loss_of(weights):
    _, validation = noisy_patterns()
    inputs, labels = validation.tensors
    model = RoundedLinear(CLASSES)
    model.load_state_dict(weights)
    return squared_error()(model(inputs), labels).item()


@pytest.mark.parametrize(
    ("release", "name"),
    [
        *(of_release("fbc7a37", name) for name in ("gsbp-2", "gsbp-7", "dense-2")),
        *(
            of_release(release, name)
            for release in RELEASES[1:]
            for name in ("gsbp-2", "gsbp-3-delay-1", "gsbp-2-auto", "dense-2")
        ),
    ],
    indirect=["release"],
    scope="package",
)
def test_a_stopped_job_continues(service, release, stored_by, jobs, tmp_path, name):
    """Under today's rule, so only dense must end with the released weights."""
    job_id = jobs["stopped"][name]
    workers = jobs["answers"][f"/v1/jobs/{job_id}"]["spec"]["cluster"]["workers"]
    folder = _resumed(service, job_id, tmp_path, workers=workers)
    before, after = _metrics_after_the_stop(folder, jobs, job_id)
    assert after[-1]["dense_bytes"] == 2 * before[-1]["dense_bytes"]
    # Where `auto` chose a long period, no round falls in the next record's five steps.
    first_with_a_round = after[((before[-1].get("every") or 1) - 1) // 5]
    assert first_with_a_round["bytes_sent"] > before[-1]["bytes_sent"]
    # With new weights, the loss would be back where it began.
    assert after[0]["loss"] < (before[0]["loss"] + before[-1]["loss"]) / 2
    released = safetensors.torch.load_file(stored_by(release) / f"{name}.safetensors")
    if name.startswith("dense"):
        torch.testing.assert_close(load_model(folder), released, rtol=0, atol=0)
    else:
        assert _loss_of(load_model(folder)) < 1.15 * _loss_of(released)


@pytest.mark.parametrize(
    ("release", "name", "workers"),
    [
        of_release("fbc7a37", "gsbp-2", 3),
        of_release("fbc7a37", "gsbp-7", 2),
        of_release("fbc7a37", "dense-2", 1),
        of_release("e02dd01", "gsbp-3-delay-1", 2),
    ],
    indirect=["release"],
    scope="package",
)
def test_a_stopped_job_resumes_with_other_workers(service, jobs, tmp_path, name, workers):
    job_id = jobs["stopped"][name]
    folder = _resumed(service, job_id, tmp_path, workers=workers)
    before, after = _metrics_after_the_stop(folder, jobs, job_id)
    assert len(after[0]["worker_ms"]) == workers
    # With new weights, the loss would be back where it began.
    assert after[0]["loss"] < (before[0]["loss"] + before[-1]["loss"]) / 2


def test_an_exported_model_predicts_the_same(release, stored_by):
    folder = stored_by(release) / "export"
    images = sorted(folder.glob("*.png"))
    printed = gsbp("predict", folder / "model.safetensors", *images, "--top", 3, "--json")
    assert printed.returncode == 0, printed.stderr
    expected = json.loads((folder / "expected.json").read_text())
    for then, now in zip(expected, json.loads(printed.stdout), strict=True):
        assert [p["class"] for p in now["predictions"]] == [p["class"] for p in then]
        # Convolutions round differently on each processor.
        scores = pytest.approx([p["score"] for p in then], abs=1e-4)
        assert [p["score"] for p in now["predictions"]] == scores
