import os

import safetensors.torch
import torch
from accelerate.state import AcceleratorState
from torch import nn
from transformers import Trainer, TrainerCallback, TrainingArguments

from gsbp_ray.transformers import CompressedTrainer
from harness.trainers.recipe import Watch, flat


class Module(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, labels):
        return {"loss": self.model(labels)}


class Averaging(TrainerCallback):
    def __init__(self, trainer, average):
        self.trainer, self.average = trainer, average

    def on_step_end(self, *_, model, **__):
        with self.trainer.shared_weights():
            self.average.update_parameters(model)


def train(recipe, folder):
    AcceleratorState._reset_state()  # both would keep an earlier run's precision
    os.environ.pop("ACCELERATE_MIXED_PRECISION", None)
    watch = Watch(recipe)
    model = Module(watch.model)
    arguments = TrainingArguments(
        folder,
        use_cpu=True,
        num_train_epochs=recipe.epochs,
        per_device_train_batch_size=recipe.batch_size,
        per_device_eval_batch_size=512,
        gradient_accumulation_steps=recipe.accumulation,
        max_grad_norm=recipe.clip_norm,
        bf16=recipe.bf16,
        eval_strategy="epoch",
        save_strategy="epoch" if recipe.saves else "no",
        logging_strategy="epoch",
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
        report_to=[],
    )
    optimizer = recipe.make_optimizer(model.parameters())
    is_stock = recipe.compression is None
    trainer = (Trainer if is_stock else CompressedTrainer)(
        model,
        arguments,
        train_dataset=[{"labels": row} for row in recipe.rows],
        eval_dataset=[{"labels": row} for row in recipe.held_out],
        optimizers=(optimizer, recipe.make_schedule(optimizer)),
        **recipe.compression or {},
    )
    if recipe.averages:
        trainer.add_callback(averaging := Averaging(trainer, recipe.make_average(model)))
    trainer.train(recipe.resumes_from and str(recipe.resumes_from))
    shown = watch.shown
    shown.stats = None if is_stock else trainer.stats()
    shown.logged = {k: v for entry in trainer.state.log_history for k, v in entry.items()}
    shown.checkpoints = sorted(folder.glob("checkpoint-*"), key=lambda path: int(path.name[11:]))
    shown.average = flat(averaging.average.module.parameters()) if recipe.averages else None
    return watch


def read_checkpoint(path):
    weights = safetensors.torch.load_file(path / "model.safetensors")
    return weights, torch.load(path / "optimizer.pt", weights_only=True)
