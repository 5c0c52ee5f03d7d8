"""Shards inside each node, and compression between them. Run with `torchrun --nproc-per-node 4`.

Here, two pairs of processes stand for two nodes.
"""

import torch
import torch.distributed as dist
from task import STEPS, choose_device, loss_at, make_model, report
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import gsbp_ray

device, backend = choose_device()
dist.init_process_group(backend)
mesh = init_device_mesh(device.type, (2, 2), mesh_dim_names=("node", "shard"))
model = make_model()
fully_shard(model, mesh=mesh["shard"])
optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
optimizer = gsbp_ray.CompressedOptimizer(optimizer, model, ratio=100)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)

for step in range(STEPS):
    optimizer.zero_grad()
    loss_at(model, step).backward()
    optimizer.step()
    schedule.step()

optimizer.finish()
report(model, optimizer.stats().compression_ratio)
dist.destroy_process_group()
