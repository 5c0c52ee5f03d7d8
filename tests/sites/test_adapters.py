"""Each framework's plain script, unchanged, as a site."""

import os
import time
from contextlib import suppress
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.data import DataLoader

from tests.sites.scripts import final_results
from tests.support.scripts import batch, mlp

pytestmark = pytest.mark.full

ROWS = torch.column_stack([*batch(0, 0, 320), torch.arange(320)])


class Model(nn.Module):
    """A row is a sample, its label and its number."""

    def __init__(self, step_s, lives_for=None):
        super().__init__()
        self.rates, self.lives_for = [], lives_for
        self.layers, self.seen, self.step_s = mlp(width=256), [], step_s

    def forward(self, labels):
        if len(self.seen) == self.lives_for:
            raise SystemExit(1)
        time.sleep(self.step_s)
        self.rates.append(self.rate())
        self.seen += labels[:, -1].int().tolist()
        return {
            "loss": nn.functional.cross_entropy(self.layers(labels[:, :-2]), labels[:, -2].long())
        }


def falling(model, optimizer, steps):
    model.rate = lambda: optimizer.param_groups[0]["lr"]
    return torch.optim.lr_scheduler.PolynomialLR(optimizer, steps)


def with_lightning(model, epochs, folder):
    import lightning.pytorch as pl

    from gsbp_ray.lightning import CompressedStrategy

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = model.layers

        def training_step(self, rows):
            return model(rows)["loss"]

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters())
            steps = self.trainer.estimated_stepping_batches
            return [optimizer], [
                {"scheduler": falling(model, optimizer, steps), "interval": "step"}
            ]

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    quiet = {"logger": False, "enable_progress_bar": False, "default_root_dir": folder}
    trainer = pl.Trainer(
        strategy=CompressedStrategy(), accelerator="cpu", max_epochs=epochs, **quiet
    )
    trainer.fit(Module(), DataLoader(ROWS, 8, shuffle=True))
    return torch.load(trainer.checkpoint_callback.best_model_path)["state_dict"]


def with_transformers(model, epochs, folder):
    from transformers import TrainingArguments
    from transformers.trainer_utils import get_last_checkpoint

    from gsbp_ray.transformers import CompressedTrainer

    quiet = {"disable_tqdm": True, "report_to": [], "save_strategy": "epoch"}
    arguments = TrainingArguments(
        folder, use_cpu=True, num_train_epochs=epochs, learning_rate=1e-3, **quiet
    )
    trainer = CompressedTrainer(model, arguments, train_dataset=[{"labels": row} for row in ROWS])
    model.rate = lambda: trainer.optimizer.param_groups[0]["lr"]
    trainer.train()
    return safetensors.torch.load_file(Path(get_last_checkpoint(folder), "model.safetensors"))


def with_accelerate(model, epochs, folder):
    from gsbp_ray.accelerate import CompressedAccelerator

    accelerator = CompressedAccelerator(cpu=True)
    loader = accelerator.prepare(DataLoader(ROWS, 8, shuffle=True))
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = falling(model, optimizer, epochs * len(loader))
    model, optimizer, schedule = accelerator.prepare(model, optimizer, schedule)
    for _ in range(epochs):
        for rows in loader:
            optimizer.zero_grad()
            accelerator.backward(model(rows)["loss"])
            optimizer.step()
            schedule.step()
    accelerator.finish()
    return safetensors.torch.load_file(accelerator.save_state(folder) / "model.safetensors")


class Result:
    def __init__(self, code, script, step_s, folder):
        os.environ["GSBP_JOIN"], model = code, Model(step_s)
        self.last_checkpoint = script(model, 3, folder)
        self.state, self.seen = model.state_dict(), model.seen


each_script = pytest.mark.parametrize(
    "script", [with_lightning, with_transformers, with_accelerate]
)


@each_script
def test_sites_divide_each_epoch_and_stop_with_the_leader(hub, tmp_path, script):
    sites = [hub.site(Result, script, step_s, tmp_path / str(step_s)) for step_s in (0.02, 0.08)]
    fast, slow = final_results(hub, sites)
    assert len({*fast.seen[:160], *slow.seen[:80]}) == 240
    assert len(slow.seen) < len(fast.seen) == 3 * len(ROWS) / 2
    for saved in fast.last_checkpoint, slow.last_checkpoint:
        assert all(torch.equal(saved[name], tensor) for name, tensor in fast.state.items())


def live_briefly(code, script, folder):
    os.environ["GSBP_JOIN"], model = code, Model(0, lives_for=8 * 50)
    with suppress(SystemExit):
        script(model, 3, folder)
    return model.rates


@each_script
def test_a_run_whose_sites_each_live_for_a_part_of_it_ends_on_schedule(start_hub, tmp_path, script):
    hub = start_hub(min=1)
    lives = [hub.site(live_briefly, script, tmp_path / str(n)).result() for n in range(3)]
    hub.process.result()
    assert hub.folder.read_status().step == 120
    assert 120 <= sum(map(len, lives)) <= 126
    for rates, step in zip(lives, (0, 50, 100), strict=True):
        assert rates[0] == pytest.approx(1e-3 * (1 - step / 120), abs=4e-5)
    assert lives[-1][-1] == pytest.approx(1e-3 / 120, abs=1e-5)
