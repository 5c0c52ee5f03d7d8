"""A Ray Train function of your own, with compression. Run with `python`, or as a Ray job."""

import tempfile

import ray.train
import torch
from ray.train.torch import TorchTrainer
from task import STEPS, has_gpus, loss_at, make_model, report

from gsbp_ray import ray_train


def train():
    model = make_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
    model, optimizer = ray_train.prepare(model, optimizer, ratio=100)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    if saved := ray_train.restore(optimizer):  # after a fault
        schedule.load_state_dict(saved["schedule"])

    for step in range(schedule.last_epoch, STEPS):
        optimizer.zero_grad()
        (loss := loss_at(model, step)).backward()
        optimizer.step()
        schedule.step()
        if step % 100 == 99:
            ray_train.report({"loss": loss.item()}, optimizer, {"schedule": schedule.state_dict()})

    optimizer.finish()
    report(model, optimizer.stats().compression_ratio)


with tempfile.TemporaryDirectory() as storage:  # on several nodes, give a place that they share
    settings = ray.train.RunConfig(storage_path=storage)
    scaling = ray.train.ScalingConfig(
        num_workers=2, use_gpu=has_gpus(2), resources_per_worker={"CPU": 0.5}
    )
    TorchTrainer(train, scaling_config=scaling, run_config=settings).fit()
