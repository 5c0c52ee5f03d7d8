"""What the fault tests share."""

import json
from itertools import pairwise

import safetensors.torch
import torch

from harness.local_run import load_model, run_locally
from harness.service import wait_until

_UNDISTURBED = {}  # by what decides a run's result


def steerable_spec(control, **cluster):
    return {
        "model": {"name": "tests.full.faulty:model", "options": {"control": str(control)}},
        "training": {"epochs": 12, "log_every_steps": 5},
        "checkpoint": {"every_steps": 10},
        "cluster": cluster,
    }


def _undisturbed(spec, control):
    """The model and the records of a calm run. Most tests' jobs differ only in their patience."""
    key = json.dumps(spec | {"name": "", "cluster": spec["cluster"]["workers"]})
    key = key.replace(str(control), "")
    if key not in _UNDISTURBED:
        folder = run_locally(control / "undisturbed", **spec)
        _UNDISTURBED[key] = load_model(folder), list(folder.metrics.read())
    return _UNDISTURBED[key]


def assert_as_if_undisturbed(service, job_id, control):
    job = service.wait(job_id)
    assert (job["state"], job["reason"]) == ("succeeded", None)
    calm_model, calm = _undisturbed(job["spec"], control)
    model = safetensors.torch.load(service.client.get(f"/v1/jobs/{job_id}/model").content)
    torch.testing.assert_close(model, calm_model, rtol=0, atol=0)
    metrics = service.metrics(job_id)
    recorded = among(metrics, calm)
    assert [(m["step"], m["bytes_sent"]) for m in recorded] == [
        (m.step, m.bytes_sent) for m in calm
    ]
    # A loss is the mean since the record before.
    shortened = [after for before, after in pairwise(metrics) if before not in recorded]
    assert all(
        m["loss"] == own.loss for m, own in zip(recorded, calm, strict=True) if m not in shortened
    )


def among(metrics, calm):
    """The records of the steps that a calm run records. Workers also record where they leave."""
    steps = {metric.step for metric in calm}
    return [metric for metric in metrics if metric["step"] in steps]


def await_new_checkpoint(service, job_id):
    before = service.logs(job_id).count("Saved the checkpoint")
    service.wait_for_steps(job_id)
    wait_until(lambda: service.logs(job_id).count("Saved the checkpoint") > before)


def assert_no_worker_is_left(service):
    wait_until(lambda: not service.processes("ray::RayTrainWorker"), 60)
