"""A script for `torchrun`, and as it is for a job: see jobs/own-script.yaml."""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
from task import STEPS, accuracy_of, choose_device, loss_at, make_model

import gsbp_ray

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=STEPS)
steps = parser.parse_args().steps
path = Path(os.environ.get("GSBP_CHECKPOINT_DIR", "."), "checkpoint.pt")

device, backend = choose_device()
dist.init_process_group(backend)
model = make_model(seed=int(os.environ.get("GSBP_SEED", 0))).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
optimizer = gsbp_ray.CompressedOptimizer(optimizer, model)  # a job's spec gives the settings
done = 0
if path.exists():
    state = torch.load(path, "cpu", weights_only=True)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    done = state["step"]

for step in range(done + 1, steps + 1):
    optimizer.zero_grad()
    loss = loss_at(model, step)
    loss.backward()
    optimizer.step()
    gsbp_ray.log(loss=loss, total_steps=steps)
    if step % 50 == 0 or step == steps:
        state = {"optimizer": optimizer.portable_state_dict(), "step": step}
        with optimizer.global_weights():
            gsbp_ray.log(accuracy=(accuracy := accuracy_of(model)))
            if dist.get_rank() == 0:
                torch.save(state | {"model": model.state_dict()}, draft := f"{path}.part")
                os.replace(draft, path)  # a fault must not leave half a file
                print(f"step {step}: accuracy {accuracy:.3f}")
        model.train()
dist.destroy_process_group()
