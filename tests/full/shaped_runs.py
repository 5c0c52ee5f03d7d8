"""A worker that prints what short jobs record, on the link as it is and on a slow one."""

import json
import sys
import tempfile

import torch
import torch.distributed as dist

from gsbp_ray.training.loop import Trainer
from gsbp_ray.transport.torch_transport import TorchTransport
from harness.hosts import shape_own_link
from harness.local_run import create_run

dist.init_process_group("gloo")
training = {"max_steps": int(sys.argv[1]), "log_every_steps": 2, "eval_every_steps": 2}
summaries = {}
for method, mbit in json.loads(sys.argv[2]).items():
    for rate in None, f"{mbit}mbit":
        shape_own_link(rate, burst_kb=2)
        with tempfile.TemporaryDirectory() as storage:  # each rank its own, and only rank 0 writes
            folder = create_run(storage, compression={"method": method}, training=training)
            Trainer(folder.read_run(), folder, TorchTransport(), torch.device("cpu"), 0).train()
            if status := folder.read_status():
                last = folder.metrics.overview()[-1].model_dump()
                summaries.setdefault(method, []).append((status.summary.model_dump(), last))
print(json.dumps(summaries))
dist.destroy_process_group()
