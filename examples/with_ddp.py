"""The starting point: stock DDP. Keep task.py beside it, and run `torchrun --nproc-per-node 2`."""

import torch
import torch.distributed as dist
from task import STEPS, choose_device, loss_at, make_model, report
from torch.nn.parallel import DistributedDataParallel

device, backend = choose_device()
dist.init_process_group(backend)
model = DistributedDataParallel(make_model().to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)

for step in range(STEPS):
    optimizer.zero_grad()
    loss_at(model, step).backward()
    optimizer.step()
    schedule.step()

report(model)
dist.destroy_process_group()
