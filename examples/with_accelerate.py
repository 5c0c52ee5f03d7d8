"""Accelerate with compression. Run with `torchrun --nproc-per-node 2`."""

import torch
from task import data_set, has_gpus, make_model, report
from torch.utils.data import DataLoader

from gsbp_ray.accelerate import CompressedAccelerator

accelerator = CompressedAccelerator(cpu=not has_gpus(), ratio=100)
model, loader = make_model(), DataLoader(data_set(25_600, seed=2), batch_size=64)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(loader))
model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)

for batch in loader:
    optimizer.zero_grad()
    accelerator.backward(torch.nn.functional.cross_entropy(model(batch["inputs"]), batch["labels"]))
    optimizer.step()
    schedule.step()

with accelerator.global_weights():
    report(model, accelerator.stats().compression_ratio)
accelerator.end_training()
