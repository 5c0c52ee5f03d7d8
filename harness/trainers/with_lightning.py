import os

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import ModelCheckpoint, WeightAveraging
from lightning.pytorch.loggers import Logger
from torch.utils.data import DataLoader, DistributedSampler

from gsbp_ray.lightning import CompressedStrategy
from harness.trainers.recipe import AVERAGING, Watch, flat


class Module(pl.LightningModule):
    def __init__(self, model, recipe):
        super().__init__()
        self.model, self.recipe = model, recipe

    def training_step(self, rows):
        return self.model(rows)

    def validation_step(self, rows):
        self.log("loss", self.model(rows), sync_dist=True)

    def configure_optimizers(self):
        optimizer = self.recipe.make_optimizer(self.parameters())
        return [optimizer], [
            {"scheduler": self.recipe.make_schedule(optimizer), "interval": "step"}
        ]


class Memory(Logger):
    name, version = "memory", 0

    def __init__(self, logged):
        super().__init__()
        self.logged = logged

    def log_metrics(self, metrics, step=None):
        self.logged.update(metrics)

    def log_hyperparams(self, params):
        pass


def train(recipe, folder, **changes):
    watch = Watch(recipe)
    callbacks = [ModelCheckpoint(folder, "{epoch}", save_top_k=-1)] * recipe.saves
    callbacks += [WeightAveraging(**AVERAGING)] * recipe.averages
    is_stock = recipe.compression is None
    ranks_per_node = int(os.environ["LOCAL_WORLD_SIZE"])
    settings = {
        "strategy": "ddp" if is_stock else CompressedStrategy(**recipe.compression),
        "accelerator": "cpu",
        "devices": ranks_per_node,
        "num_nodes": dist.get_world_size() // ranks_per_node,
        "max_epochs": recipe.epochs,
        "accumulate_grad_batches": recipe.accumulation,
        "gradient_clip_val": recipe.clip_norm,
        "precision": "bf16-mixed" if recipe.bf16 else None,
        "callbacks": callbacks,
        "logger": Memory(watch.shown.logged),
        "log_every_n_steps": 1,
        "num_sanity_val_steps": 0,
        "enable_checkpointing": recipe.saves,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    trainer = pl.Trainer(**settings | changes)
    order = DistributedSampler(recipe.rows, shuffle=False)
    loaders = (
        DataLoader(recipe.rows, recipe.batch_size, sampler=order),
        DataLoader(recipe.held_out, 512),
    )
    trainer.fit(Module(watch.model, recipe), *loaders, ckpt_path=recipe.resumes_from)
    watch.shown.stats = None if is_stock else trainer.strategy.stats()
    watch.shown.checkpoints = sorted(folder.glob("*.ckpt"))
    if recipe.averages:
        watch.shown.average = flat(callbacks[-1]._average_model.module.parameters())
    return watch


def read_checkpoint(path):
    """The model's weights, and the optimizer's state."""
    saved = torch.load(path, weights_only=True)
    return saved["state_dict"], saved["optimizer_states"][0]
