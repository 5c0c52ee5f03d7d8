"""One site of a hub's run. Run with `GSBP_JOIN=CODE python with_sites.py` on each machine."""

import torch
from task import data_set, make_model, report
from torch.utils.data import DataLoader

import gsbp_ray

EPOCHS = 2

model = make_model()
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
optimizer = gsbp_ray.CompressedOptimizer(optimizer, model, ratio="auto")
loader = gsbp_ray.site_loader(DataLoader(data_set(12_800, seed=2), 64, shuffle=True))
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS * len(loader))

for batch in (batch for _ in range(EPOCHS) for batch in loader):
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(model(batch["inputs"]), batch["labels"]).backward()
    optimizer.step()
    schedule.step()
    if optimizer.finished:  # a faster site has come to the end
        break

optimizer.finish()
report(model, optimizer.stats().compression_ratio)
