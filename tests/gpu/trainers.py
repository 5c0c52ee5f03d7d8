"""The adapters for Accelerate, Hugging Face's Trainer and Lightning, on two ranks over NCCL.

Each validates, saves a checkpoint after every epoch, and resumes from the first. The frameworks
are imported on the ranks, since one might start CUDA, which no fork survives.
"""

import os
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from harness.trainers import pretend_launched
from tests.gpu.checks import run_checks
from tests.gpu.scripts import ADAMW
from tests.support.scripts import batch, flat, loss_of, mlp

EPOCHS, BATCH_SIZE = 2, 32
ROWS, HELD_OUT = torch.column_stack(batch(0, 0, 2560)), torch.column_stack(batch(0, 1, 64))


class Classifier(nn.Module):
    """A row is a sample with its label. The Trainer wants those names for the batch and loss."""

    def __init__(self, device):
        super().__init__()
        self.layers, self._expected_device = mlp(), device

    def forward(self, labels):
        assert labels.device == self._expected_device, f"the framework chose {labels.device}"
        logits = self.layers(labels[:, :-1])
        return {"loss": nn.functional.cross_entropy(logits, labels[:, -1].long())}


def with_accelerate(model, device, folder, resumes):
    from gsbp_ray.accelerate import CompressedAccelerator

    accelerator = CompressedAccelerator(cpu=device.type == "cpu")
    loader = DataLoader(ROWS, BATCH_SIZE)
    model, optimizer, loader = accelerator.prepare(model, ADAMW(model.parameters()), loader)
    if resumes:
        accelerator.load_state(folder / "0")
    for epoch in range(resumes, EPOCHS):
        for rows in loader:
            optimizer.zero_grad()
            accelerator.backward(model(rows)["loss"])
            optimizer.step()
        with accelerator.global_weights(), torch.no_grad():
            model(HELD_OUT.to(device))
        accelerator.save_state(folder / str(epoch))
    accelerator.finish()
    return accelerator.stats()


def with_transformers(model, device, folder, resumes):
    from transformers import TrainingArguments

    from gsbp_ray.transformers import CompressedTrainer

    arguments = TrainingArguments(
        str(folder),
        use_cpu=device.type == "cpu",
        num_train_epochs=EPOCHS,
        learning_rate=0.006,
        per_device_train_batch_size=BATCH_SIZE,
        eval_strategy="epoch",
        save_strategy="epoch",
        logging_strategy="no",
        disable_tqdm=True,
        report_to=[],
    )
    rows, held_out = ([{"labels": row} for row in split] for split in (ROWS, HELD_OUT))
    trainer = CompressedTrainer(model, arguments, train_dataset=rows, eval_dataset=held_out)
    trainer.train(str(folder / f"checkpoint-{len(ROWS) // (2 * BATCH_SIZE)}") if resumes else None)
    return trainer.stats()


def with_lightning(model, device, folder, resumes):
    import lightning.pytorch as pl
    from lightning.pytorch.plugins.environments import LightningEnvironment

    from gsbp_ray.lightning import CompressedStrategy

    class Module(pl.LightningModule):
        def training_step(self, rows):
            return self.model(rows)["loss"]

        validation_step = training_step

        def configure_optimizers(self):
            return ADAMW(self.parameters())

    # Lightning gives each rank of a node a card of its own, so each poses as a node.
    os.environ.update(NODE_RANK=os.environ["RANK"], LOCAL_RANK="0")
    trainer = pl.Trainer(
        accelerator=device.type,
        devices=[device.index] if device.type == "cuda" else 1,
        num_nodes=2,
        strategy=CompressedStrategy(),
        plugins=[LightningEnvironment()],  # or it would start MPI to look for a launcher
        max_epochs=EPOCHS,
        callbacks=[pl.callbacks.ModelCheckpoint(folder, "{epoch}", save_top_k=-1)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    module, order = Module(), DistributedSampler(ROWS, shuffle=False)
    module.model = model
    loaders = DataLoader(ROWS, BATCH_SIZE, sampler=order), DataLoader(HELD_OUT, BATCH_SIZE)
    trainer.fit(module, *loaders, ckpt_path=folder / "epoch=0.ckpt" if resumes else None)
    return trainer.strategy.stats()


def trains_and_resumes(train, folder, rank, device):
    """`train` takes the model, the device, the folder and whether to resume. It returns stats."""
    whole, resumed = Classifier(device), Classifier(device)
    for model in whole, resumed:
        stats = train(model, device, folder, model is resumed)
        assert stats.compression_ratio >= 100, stats
        torch.distributed.barrier()  # the checkpoints are written
    loss = loss_of(whole.layers, 999, 999, 1000).item()
    assert loss < 0.7, f"the loss is {loss:.3f}"
    assert torch.equal(flat(whole), flat(resumed)), "the resumed run differs"
    return flat(whole)


def _as_launched(train, folder, rank, device):
    pretend_launched()
    return trains_and_resumes(train, folder / train.__name__, rank, device)


def main(device_type):
    with TemporaryDirectory() as folder:
        checks = {
            train.__name__.removeprefix("with_"): partial(_as_launched, train, Path(folder))
            for train in (with_accelerate, with_transformers, with_lightning)
        }
        run_checks("nccl" if device_type == "cuda" else "gloo", device_type, {2: checks})
