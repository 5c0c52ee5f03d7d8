"""Jobs on one real, embedded Ray cluster."""

import csv
import json
import shutil
import subprocess
from itertools import pairwise

import numpy as np
import pytest
import safetensors.torch
import torch
from PIL import Image
from sklearn.datasets import load_digits

from gsbp_api.client import Client
from gsbp_ray.workloads.coco_score import coco_score
from gsbp_ray.workloads.models.resnet_mini import ResNetMini
from harness.local_run import load_model, run_locally
from harness.service import BIN, REPOSITORY, clean_environment, gsbp, serve, wait_until
from tests.support.boxes import NAMES, objects_of, write_voc
from tests.support.images import write_classes
from tests.support.processes import has_loaded_torch


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    flags = "--allow-module", "examples", "--script-root", REPOSITORY / "examples"
    with serve(tmp_path_factory.mktemp("home"), *flags) as running:
        yield running


@pytest.fixture(scope="module")
def demo_job(service):
    return service.wait(service.submit({"name": "$(demo) 'job'"}))


def test_health_shows_the_cluster(service):
    health = service.client.get("/healthz").raise_for_status().json()
    assert health["resources"]["CPU"] >= 1


def test_the_default_job_is_accurate_at_100x(demo_job):
    assert (demo_job["state"], demo_job["reason"]) == ("succeeded", None)
    assert demo_job["progress"] == {"step": 308, "total_steps": 308, "eta_s": 0}
    summary = demo_job["summary"]
    assert summary["accuracy"] >= 0.95
    assert summary["dense_bytes"] == 308 * 4 * 177_546
    assert summary["compression_ratio"] == summary["dense_bytes"] / summary["bytes_sent"] >= 100


def test_its_metrics(service, demo_job):
    metrics = service.metrics(demo_job["id"])
    steps = sorted({*range(10, 308, 10), *range(22, 309, 22)})
    assert [metric["step"] for metric in metrics] == steps
    for metric in metrics:
        parts = [metric[f"{part}_ms"] for part in ("data", "compute", "codec", "wait")]
        assert min(*parts, metric["residual_norm"], metric["lr"]) > 0
        assert sum(parts) == pytest.approx(metric["step_ms"])
    # Computing is what the other parts leave of a step, so the step is held against the clock.
    spans = [(a, b) for a, b in pairwise(metrics) if b["accuracy"] is None]
    stepping_s = sum((b["step"] - a["step"]) * b["step_ms"] / 1000 for a, b in spans)
    clock_s = sum(b["elapsed_s"] - a["elapsed_s"] for a, b in spans)
    assert stepping_s == pytest.approx(clock_s, rel=0.25)
    assert service.metrics(demo_job["id"], after_step=300) == metrics[-1:]
    thinned = service.metrics(demo_job["id"], points=20)
    assert len(thinned) <= 20
    assert max(metrics, key=lambda metric: metric["step_ms"]) in thinned
    layers = service.client.get(f"/v1/jobs/{demo_job['id']}/layers").json()["items"]
    rates = zip(layers, metrics[-1]["sampling"]["draw_rates"], strict=True)
    drawn = sum(layer["blocks"] * rate for layer, rate in rates)
    assert drawn / sum(layer["blocks"] for layer in layers) == pytest.approx(0.284, abs=0.005)
    text = service.client.get(f"/v1/jobs/{demo_job['id']}/metrics?format=csv").text
    losses = [float(row["loss"]) for row in csv.DictReader(text.splitlines())]
    assert losses == [metric["loss"] for metric in metrics]


def test_its_log(service, demo_job):
    log = service.logs(demo_job["id"])
    assert "Training resnet-mini (177,546 parameters) with gsbp" in log
    assert "\x1b" not in log


def test_its_model_reproduces_the_reported_accuracy(service, demo_job, tmp_path):
    path = tmp_path / "model.safetensors"
    path.write_bytes(service.client.get(f"/v1/jobs/{demo_job['id']}/model").content)
    model = ResNetMini(10).eval()
    with safetensors.safe_open(path, "pt") as file:
        model.load_state_dict({name: file.get_tensor(name) for name in file.offset_keys()})
        mean, std = (torch.tensor(json.loads(file.metadata()[key])) for key in ("mean", "std"))
    digits = load_digits()
    held = torch.randperm(1797, generator=torch.Generator().manual_seed(0))[:359]
    grey = (digits.images[held] * 255 / 16).round().astype("uint8")
    enlarged = np.stack([Image.fromarray(image).resize((16, 16), Image.BILINEAR) for image in grey])
    pixels = torch.tensor(enlarged)[:, None] / 255
    answers = model((pixels - mean[:, None, None]) / std[:, None, None]).argmax(1)
    right = int((answers == torch.tensor(digits.target)[held]).sum())
    assert right / 359 == demo_job["summary"]["accuracy"]


@pytest.mark.full
def test_a_job_chooses_its_ratio_and_its_decisions_replay_it(service, tmp_path):
    spec = {"compression": {"ratio": "auto"}, "training": {"epochs": 5}}
    job = service.wait(service.submit(spec))
    assert job["state"] == "succeeded"
    with Client(str(service.client.base_url)) as client:
        decisions = [decision.model_dump() for decision in client.decisions(job["id"])]
    assert decisions[0]["step"] == 1
    assert 10 < decisions[1]["step"] <= 20
    assert "Mbit/s" in decisions[1]["reason"]
    assert service.logs(job["id"]).count(decisions[1]["reason"]) == 1
    for metric in service.metrics(job["id"]):
        in_force = [decision for decision in decisions if decision["step"] <= metric["step"]][-1]
        assert all(metric[name] == in_force[name] for name in in_force.keys() - {"step"})

    spec["compression"]["decisions"] = decisions
    model = safetensors.torch.load(service.client.get(f"/v1/jobs/{job['id']}/model").content)
    torch.testing.assert_close(load_model(run_locally(tmp_path, **spec)), model, rtol=0, atol=0)


@pytest.mark.full
def test_a_detector_with_its_events_and_its_exported_model(service, tmp_path):
    data = write_voc(tmp_path / "voc") | {"image_size": 64}
    model = {
        "name": "fasterrcnn_mobilenet_v3_large_320_fpn",
        "options": {"box_batch_size_per_image": 16},
    }
    training = {"batch_size": 2, "epochs": 2}
    job_id = service.submit(
        {"model": model, "data": data, "training": training, "optimizer": {"lr": 0.001}}
    )
    lines = service.client.get(f"/v1/jobs/{job_id}/events").text.splitlines()
    events = [json.loads(line[6:]) for line in lines if line.startswith("data: ")]
    assert [event["step"] for event in events if "step" in event] == [2, 4]
    assert events[-1] == service.job(job_id)
    assert (events[-1]["state"], events[-1]["summary"]["accuracy"]) == ("succeeded", None)
    scores = [event["map"] for event in events if "step" in event]
    assert events[-1]["summary"]["map"] == scores[-1]

    service.run("export", job_id, "--best", "-o", tmp_path / "best.safetensors")
    held_out = {index: tmp_path / f"voc/JPEGImages/{index}.png" for index in (8, 9, 10)}
    arguments = tmp_path / "best.safetensors", *held_out.values(), "--threshold", 0
    results = json.loads(gsbp("predict", *arguments, "--json").stdout)
    assert {found["class"] for found in results[0]["predictions"]} == {"blue", "red"}
    truths = [[i, *box, NAMES.index(name), 0] for i in held_out for name, box in objects_of(i)]
    answers = [
        [index, *found["box"], NAMES.index(found["class"]), found["score"]]
        for index, result in zip(held_out, results, strict=True)
        for found in result["predictions"]
    ]
    rescored, _ = coco_score(torch.tensor(truths).float(), torch.tensor(answers))
    assert 0 < rescored == pytest.approx(max(scores), rel=0.05)


def test_a_failure_shows_its_real_cause_and_is_not_retried(service):
    write_classes(service.home / "pictures", 40)
    (service.home / "pictures/red/7.png").write_text("not a picture")
    data = {"name": "image_folder", "path": "pictures"}  # relative to the service's folder
    job = service.wait(service.submit({"data": data, "training": {"batch_size": 8}}))
    assert job["state"] == "failed"
    assert job["reason"].startswith(f"cannot read the image {service.home}/pictures/red/7.png")
    assert "Attempt 2" not in service.logs(job["id"])


def test_a_wrong_path_fails_before_any_worker_starts(service):
    job = service.wait(service.submit({"data": {"name": "image_folder", "path": "nowhere"}}))
    assert job["reason"].startswith(f"data.path: there is no {service.home}/nowhere on ")
    assert "worker group" not in service.logs(job["id"])


def test_bad_data_fails_before_any_worker_starts(service, tmp_path):
    write_classes(tmp_path, 30)
    (tmp_path / "red/3.png").write_text("<html>")
    job = service.wait(service.submit({"data": {"name": "image_folder", "path": str(tmp_path)}}))
    assert "red/3.png: it is not an image; `data.unreadable: skip`" in job["reason"]
    assert "worker group" not in service.logs(job["id"])


def test_a_job_that_can_never_fit_fails_with_what_it_asked_and_what_there_is(service):
    job = service.wait(service.submit({"cluster": {"workers": 1000, "use_gpu": True}}))
    assert job["state"] == "failed"
    assert "1000 workers of 0.5 CPU and 1 GPU each, but the cluster has" in job["reason"]


def assert_started_quickly(service):
    """Of a running job with two workers: no process has had to import torch for it."""
    drivers = service.processes("gsbp_ray.cluster.driver")  # and the shell around it
    assert drivers
    assert not any(map(has_loaded_torch, drivers))
    parents = [worker.parent().cmdline() for worker in service.processes("ray::RayTrainWorker")]
    assert ["gsbp_ray.cluster.head.fork_server" in parent for parent in parents] == [True, True]


@pytest.mark.full
def test_stop_saves_lets_the_next_job_start_and_resumes_with_other_workers(service):
    cpus = service.client.get("/healthz").json()["resources"]["CPU"]
    cluster = {"workers": 2, "cpus_per_worker": cpus // 2 or 0.5}
    compression = {"method": "examples.own_method:TakeTurns", "ratio": 4}
    endless = {"training": {"epochs": 10_000}, "cluster": cluster, "compression": compression}
    first, second = service.submit(endless), service.submit(endless)
    service.wait_for_steps(first)
    assert service.job(second)["reason"].startswith("waiting for room: it needs")
    assert_started_quickly(service)

    service.client.post(f"/v1/jobs/{first}/stop").raise_for_status()
    job = service.wait(first)
    assert (job["state"], job["reason"]) == ("stopped", "stopped on request")
    assert 4 <= job["summary"]["compression_ratio"] < 5.1
    assert service.metrics(first)[-1]["accuracy"] is not None
    assert service.client.get(f"/v1/jobs/{first}/model").status_code == 200

    service.wait(second, ["starting"])
    service.client.post(f"/v1/jobs/{second}/stop").raise_for_status()
    assert service.wait(second)["state"] == "stopped"

    service.client.post(f"/v1/jobs/{first}/resume", json={"workers": 1}).raise_for_status()
    stopped_at = job["progress"]["step"]
    later = wait_until(lambda: service.metrics(first, after_step=stopped_at))
    assert service.run("stop", first, "--wait").returncode == 0
    assert f"Continuing from the checkpoint of step {stopped_at}." in service.logs(first)
    assert len(later[0]["worker_ms"]) == 1


@pytest.mark.full
def test_ray_job_submit_runs_a_job_that_the_service_lists(service, tmp_path):
    shutil.copytree(REPOSITORY / "jobs", tmp_path / "jobs")
    spec = {"name": "by ray", "compression": {"method": "dense"}, "training": {"max_steps": 5}}
    (tmp_path / "spec.json").write_text(json.dumps(spec))
    command = [BIN / "ray", "job", "submit", "--working-dir", ".", "--"]
    done = subprocess.run(
        [*command, "python", "jobs/train.py", "spec.json"],
        cwd=tmp_path,
        env=clean_environment(**service.ray_environment),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    job = service.wait(wait_until(lambda: service.named("by ray"))[0]["id"])
    assert (job["state"], job["summary"]["compression_ratio"]) == ("succeeded", 1)
    assert [metric["step"] for metric in service.metrics(job["id"])] == [5]


@pytest.mark.full
def test_gsbp_train_runs_a_job_that_the_service_lists(service, tmp_path):
    spec = tmp_path / "spec.yaml"
    flags = (
        "--ray-address",
        service.ray_environment["RAY_ADDRESS"],
        "--storage",
        service.home / "runs",
    )
    token = {"RAY_AUTH_TOKEN_PATH": service.ray_environment["RAY_AUTH_TOKEN_PATH"]}
    spec.write_text("name: '[/by] train'\ntraining: {max_steps: 5}\ncompression: {method: qsgd}")
    done = gsbp("train", spec, *flags, **token)
    assert done.returncode == 0, done.stderr
    assert "[/by] train" in done.stdout
    job = service.wait(wait_until(lambda: service.named("[/by] train"))[0]["id"])
    assert job["state"] == "succeeded"
    assert "qsgd cannot reach a ratio of 100 here; it reaches 15.5" in service.logs(job["id"])

    spec.write_text("cluster: {workers: 1000}")
    done = gsbp("train", spec, *flags, **token)
    assert done.returncode == 1
    assert "The job failed: the job asks for 1000 workers" in done.stderr
    assert "wants its token" in gsbp("train", spec, *flags, RAY_AUTH_TOKEN="wrong").stderr


@pytest.mark.full
def test_a_script_runs_as_a_job_with_the_specs_compression(service):
    script = {
        "path": "as_a_job.py",
        "args": ["--steps", 60],
        "score": "accuracy",
        "goal": "maximize",
    }
    job = service.wait(service.submit({"script": script, "compression": {"ratio": 25}}))
    assert (job["state"], job["reason"], job["notice"]) == ("succeeded", None, None)
    summary, metrics = job["summary"], service.metrics(job["id"])
    assert summary["compression_ratio"] == pytest.approx(25, rel=0.05)
    assert summary["scores"]["score"] == summary["logged"]["accuracy"] > 0.7
    assert (job["progress"]["step"], job["progress"]["total_steps"]) == (60, 60)
    assert [metric["step"] for metric in metrics] == [1, *range(10, 61, 10)]
    assert [metric["step"] for metric in metrics if metric["scores"]] == [50, 60]
    assert metrics[-1]["loss"] < metrics[0]["loss"] / 2
    assert (service.home / "runs" / job["id"] / "script/checkpoint.pt").is_file()
    assert f"step 60: accuracy {summary['scores']['score']:.3f}" in service.logs(job["id"])


def test_workers_may_have_different_numbers_of_validation_batches(service):
    spec = {"data": {"validation_fraction": 0.025}, "training": {"batch_size": 11, "max_steps": 2}}
    job = service.wait(service.submit(spec), seconds=120)
    assert job["state"] == "succeeded"
    assert service.metrics(job["id"])[-1]["eval_samples"] == 23 + 22  # in batches of 22
