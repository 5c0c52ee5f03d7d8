from contextlib import nullcontext
from pathlib import Path

import ray.train
import ray.train.torch
import torch
import torch.distributed as dist

from gsbp_ray import ray_train
from harness.trainers.recipe import Watch, flat


def train(recipe, folder):
    watch, is_stock = Watch(recipe), recipe.compression is None
    average = recipe.make_average(watch.model)
    optimizer = recipe.make_optimizer(watch.model.parameters())
    if is_stock:
        model = ray.train.torch.prepare_model(watch.model)
    else:
        model, optimizer = ray_train.prepare(watch.model, optimizer, **recipe.compression)
    schedule, first_epoch = recipe.make_schedule(optimizer), 0
    if recipe.resumes_from:
        saved = ray_train.restore(optimizer, ray.train.Checkpoint(str(recipe.resumes_from)))
        schedule.load_state_dict(saved["schedule"])
        first_epoch = saved["epoch"] + 1

    own_rows = recipe.rows[dist.get_rank() :: dist.get_world_size()]
    for epoch in range(first_epoch, recipe.epochs):
        model.train()
        for of_a_step in own_rows.split(recipe.batch_size * recipe.accumulation):
            for rows in of_a_step.split(recipe.batch_size):
                with torch.autocast("cpu", enabled=recipe.bf16):
                    loss = model(rows)
                (loss / recipe.accumulation).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), recipe.clip_norm)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            if recipe.averages:
                with optimizer.shared_weights():
                    average.update_parameters(model)
        with nullcontext() if is_stock else optimizer.global_weights(), torch.no_grad():
            metrics = {"loss": float(model.eval()(recipe.held_out))}
        if recipe.saves:
            ray_train.report(
                metrics, optimizer, {"epoch": epoch, "schedule": schedule.state_dict()}
            )
    if not is_stock:
        optimizer.finish()
        watch.shown.stats = optimizer.stats()
    if recipe.saves:
        reported = ray.train.get_all_reported_checkpoints()[-recipe.epochs :]
        watch.shown.checkpoints = [Path(each.checkpoint.path) for each in reported]
        watch.shown.logged = reported[-1].metrics
    watch.shown.average = flat(average.module.parameters())
    return watch


def read_checkpoint(path):
    weights, state = (
        torch.load(path / name, weights_only=True)
        for name in (ray_train.MODEL_FILE, ray_train.STATE_FILE)
    )
    return weights, state["optimizer"]
