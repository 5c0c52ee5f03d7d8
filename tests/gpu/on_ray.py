"""A job, and the adapter for Ray Train, each with two workers that share a card.

As a script, it is the Ray job that tests the adapter: `python -m tests.gpu.on_ray FOLDER TYPE`.
"""

import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from gsbp_api import ray_jobs
from gsbp_ray.records.run import Run
from gsbp_ray.runs.launch import Launch
from gsbp_ray.runs.storage import Storage
from gsbp_ray.spec.job import JobSpec
from harness.attempts import attempt_all
from harness.service import wait_until
from harness.train_workers import run_module

SHARE = 0.5


def check_job(jobs, storage, device_type):
    on_gpus = {"use_gpu": True, "gpus_per_worker": SHARE} if device_type == "cuda" else {}
    spec = JobSpec(
        model={"name": "resnet-mini"},
        data={"name": "digits"},
        training={"epochs": 6},
        cluster={"workers": 2, "max_failures": 0, **on_gpus},
    )
    launch = Launch(folder := storage.create(run := Run(spec=spec)), run)
    jobs.submit(storage, launch)
    wait_until(lambda: jobs.ended(launch.ray_job_id))
    result = launch.read_result()
    assert result, jobs.log(launch.ray_job_id)
    assert result.state == "succeeded", jobs.log(launch.ray_job_id)
    summary = folder.read_status().summary
    print(f"The job scores {summary.scores} at {summary.compression_ratio:.1f}x.")
    assert summary.scores["accuracy"] > 0.9, summary
    assert summary.compression_ratio >= 100, summary
    assert folder.has_model()


def main(device_type):
    with TemporaryDirectory() as home:
        storage = Storage(f"{home}/runs")
        with ray_jobs.connect(None, storage) as jobs:
            attempt_all(
                {
                    "a job": partial(check_job, jobs, storage, device_type),
                    "Ray Train": partial(run_module, jobs, __name__, home, device_type),
                }
            )


def _with_ray_train(model, device, folder, resumes):
    import ray.train
    import torch.distributed as dist

    from gsbp_ray import ray_train
    from tests.gpu.trainers import ADAMW, BATCH_SIZE, EPOCHS, ROWS

    model, optimizer = ray_train.prepare(model, ADAMW(model.parameters()))
    if resumes:
        ray_train.restore(optimizer, ray.train.get_all_reported_checkpoints()[0].checkpoint)
    for epoch in range(resumes, EPOCHS):
        for rows in ROWS[dist.get_rank() :: 2].to(device).split(BATCH_SIZE):
            optimizer.zero_grad()
            model(rows)["loss"].backward()
            optimizer.step()
        ray_train.report({}, optimizer, {"epoch": epoch})
    optimizer.finish()
    return optimizer.stats()


def _check_adapter(folder, device_type):
    from ray import train
    from ray.train.torch import TorchConfig, TorchTrainer, get_device

    def work():
        import torch.distributed as dist

        from tests.gpu.trainers import trains_and_resumes

        device = get_device()
        assert device.type == device_type, device
        own = trains_and_resumes(_with_ray_train, folder, dist.get_rank(), device).cpu()
        dist.broadcast(first := own.clone(), 0)
        assert own.equal(first), "the ranks differ"

    is_on_gpu = device_type == "cuda"
    resources = {"CPU": 0.5} | ({"GPU": SHARE} if is_on_gpu else {})
    TorchTrainer(
        work,
        torch_config=TorchConfig(backend="gloo"),
        scaling_config=train.ScalingConfig(
            num_workers=2, use_gpu=is_on_gpu, resources_per_worker=resources
        ),
        run_config=train.RunConfig(storage_path=str(folder / "ray train")),
    ).fit()


if __name__ == "__main__":
    _check_adapter(Path(sys.argv[1]), sys.argv[2])
