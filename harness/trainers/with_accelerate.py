from contextlib import nullcontext

import safetensors.torch
import torch
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from accelerate.tracking import GeneralTracker
from torch.utils.data import DataLoader

from gsbp_ray.accelerate import CompressedAccelerator
from harness.trainers.recipe import Watch, flat


class Memory(GeneralTracker):
    name, requires_logging_directory, tracker = "memory", False, None

    def __init__(self, logged):
        super().__init__()
        self.logged = logged

    def log(self, values, step=None):
        self.logged.update(values)


def train(recipe, folder):
    AcceleratorState._reset_state()  # it would keep an earlier run's precision
    watch, is_stock = Watch(recipe), recipe.compression is None
    accelerator = (Accelerator if is_stock else CompressedAccelerator)(
        cpu=True,
        gradient_accumulation_steps=recipe.accumulation,
        mixed_precision="bf16" if recipe.bf16 else "no",
        log_with=Memory(watch.shown.logged),
        **recipe.compression or {},
    )
    accelerator.init_trackers("run")
    average = recipe.make_average(watch.model)
    optimizer = recipe.make_optimizer(watch.model.parameters())
    schedule = recipe.make_schedule(optimizer, calls_per_step=accelerator.num_processes)
    loader = DataLoader(recipe.rows, recipe.batch_size)
    optimizer, model, loader, schedule = accelerator.prepare(
        optimizer, watch.model, loader, schedule
    )
    first_epoch = 0
    if recipe.resumes_from:
        accelerator.load_state(recipe.resumes_from)
        first_epoch = int(recipe.resumes_from.name) + 1

    for epoch in range(first_epoch, recipe.epochs):
        model.train()
        for rows in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(rows))
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), recipe.clip_norm)
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
            if recipe.averages and accelerator.sync_gradients:
                with accelerator.shared_weights():
                    average.update_parameters(model)
        with nullcontext() if is_stock else accelerator.global_weights(), torch.no_grad():
            accelerator.log({"loss": float(model.eval()(recipe.held_out))})
        if recipe.saves:
            watch.shown.checkpoints.append(accelerator.save_state(folder / str(epoch)))
    if not is_stock:
        accelerator.finish()
        watch.shown.stats = accelerator.stats()
    watch.shown.average = flat(average.module.parameters())
    return watch


def read_checkpoint(path):
    weights = safetensors.torch.load_file(path / "model.safetensors")
    return weights, torch.load(path / "optimizer.bin", weights_only=True)
