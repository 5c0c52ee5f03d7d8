"""One site of a hub's run. Run with `GSBP_JOIN=CODE python with_sites.py` on each machine."""

from itertools import islice

import torch
from task import choose_device, data_set, make_model, report
from torch.utils.data import DataLoader

import gsbp_ray

EPOCHS = 2

device, _ = choose_device()
model = make_model().to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
optimizer = gsbp_ray.CompressedOptimizer(optimizer, model, ratio="auto")
loader = gsbp_ray.site_loader(DataLoader(data_set(12_800, seed=2), 64, shuffle=True))
steps, done = EPOCHS * len(loader), optimizer.run_steps  # a late site goes on from the run's step
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - (done + step) / steps)

for batch in islice((batch for _ in range(EPOCHS) for batch in loader), steps - done):
    optimizer.zero_grad()
    inputs, labels = batch["inputs"].to(device), batch["labels"].to(device)
    loss = torch.nn.functional.cross_entropy(model(inputs), labels)
    loss.backward()
    optimizer.step()
    schedule.step()
    gsbp_ray.log(loss=loss)
    if optimizer.finished:  # a faster site has come to the end
        break

optimizer.finish()
report(model, optimizer.stats().compression_ratio)
