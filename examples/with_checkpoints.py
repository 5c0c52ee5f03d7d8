"""Saves halfway, and continues from that file if it is there. Run with `torchrun`."""

from pathlib import Path

import torch
import torch.distributed as dist
from task import STEPS, choose_device, loss_at, make_model, report

import gsbp_ray

device, backend = choose_device()
dist.init_process_group(backend)
model = make_model().to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
optimizer = gsbp_ray.CompressedOptimizer(optimizer, model, method="gsbp", ratio=100)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
path = Path("checkpoint.pt")


def save() -> None:
    state = {"optimizer": optimizer.portable_state_dict(), "schedule": schedule.state_dict()}
    with optimizer.global_weights():
        if dist.get_rank() == 0:
            torch.save({"model": model.state_dict(), **state}, path)


def load() -> None:
    state = torch.load(path, "cpu", weights_only=True)
    model.load_state_dict(state["model"])
    schedule.load_state_dict(state["schedule"])
    optimizer.load_state_dict(state["optimizer"])  # last: it restores this rank's own weights


if path.exists():
    load()
    if dist.get_rank() == 0:
        print(f"continuing after step {schedule.last_epoch}")

for step in range(schedule.last_epoch, STEPS):
    optimizer.zero_grad()
    loss_at(model, step).backward()
    optimizer.step()
    schedule.step()
    if step + 1 == STEPS // 2:
        save()

with optimizer.global_weights():
    report(model, optimizer.stats().compression_ratio)
dist.destroy_process_group()
