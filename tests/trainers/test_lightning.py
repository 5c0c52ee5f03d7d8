"""What is particular to Lightning."""

import dataclasses
import os

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import (
    BaseFinetuning,
    LearningRateMonitor,
    ModelCheckpoint,
    StochasticWeightAveraging,
)
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.trainer.connectors import signal_connector
from torch.utils.data import DataLoader

from gsbp_ray import SetupError
from gsbp_ray.lightning import CompressedStrategy
from harness.ranks import outcomes, run_ranks
from harness.trainers import pretend_launched, train, with_lightning
from harness.trainers.recipe import Recipe, flat
from tests.support.scripts import all_equal
from tests.trainers.workload import Classifier, adamw, recipe, rows, sgd

pytestmark = pytest.mark.full


class TwoPlayers(pl.LightningModule):
    """The second steps only every other batch."""

    def __init__(self):
        super().__init__()
        self.players, self.automatic_optimization = (
            torch.nn.ModuleList([Classifier(), Classifier()]),
            False,
        )

    def training_step(self, batch, index):
        for player, optimizer in list(zip(self.players, self.optimizers(), strict=True))[
            : 1 + index % 2
        ]:
            optimizer.zero_grad()
            self.manual_backward(player(batch))
            optimizer.step()

    def configure_optimizers(self):
        return [adamw(player.parameters()) for player in self.players]


class Unfreezing(BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.model.layers[0])

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.model.layers[0], optimizer)
        if epoch > 1:  # Lightning freezes it again when a run resumes
            self.make_trainable(module.model.layers[0])


class Emergency(pl.Callback):
    """On rank 0 alone: SLURM's signal in the middle of a step, and later an exception."""

    def on_train_start(self, trainer, _):
        def signal(*_):
            if trainer.is_global_zero and trainer.global_step == 2:
                trainer._signal_connector._slurm_sigusr_handler_fn(10, None)

        os.environ["SLURM_JOB_ID"], signal_connector.call = "1", lambda *_, **__: 0
        trainer.optimizers[0]._inner.register_step_post_hook(signal)

    def on_train_batch_start(self, trainer, *_):
        if trainer.is_global_zero and trainer.global_step == 4:
            raise ValueError("a bad batch")


class AtOneRate(Recipe):
    def make_schedule(self, optimizer):
        """torch's LambdaLR fails on a parameter group that is added later."""
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, 1)


def trained_only(parameters):
    return adamw([parameter for parameter in parameters if parameter.requires_grad])


def scenarios(rank, folder):
    found = {"stock": train("lightning", recipe(None, saves=True, epochs=1), folder / "stock")}

    def run(made, **changes):
        pretend_launched()
        return with_lightning.train(made, folder, **changes).finished()

    found["from stock"] = run(recipe({}, epochs=2, resumes_from=found["stock"].checkpoints[0]))

    best = ModelCheckpoint(folder / "best", monitor="loss", mode="max")  # so not the last
    found["chooses"] = run(recipe({}, saves=True), callbacks=[best, LearningRateMonitor()])
    found["best"] = flat(torch.load(best.best_model_path, weights_only=True)["state_dict"].values())

    # Only rank 1 overflows at first.
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0 ** (10 + 10 * rank))
    clipped = recipe({"ratio": 4}, make_optimizer=sgd, clip_norm=0.05, epochs=1)
    found["fp16"] = run(clipped, plugins=[MixedPrecision("16-mixed", "cpu", scaler)])
    found["scale"] = scaler.get_scale()

    with pytest.raises(SetupError, match="use Lightning's WeightAveraging"):
        run(recipe({}), callbacks=[StochasticWeightAveraging(0.01)])
    staged = AtOneRate(**vars(recipe({}, make_optimizer=trained_only)))
    latest = ModelCheckpoint(folder / "staged", save_top_k=-1)
    found["staged"] = run(dataclasses.replace(staged, saves=True), callbacks=[Unfreezing(), latest])
    checkpoint = sorted((folder / "staged").glob("*.ckpt"))[1]
    found["staged again"] = run(
        dataclasses.replace(staged, resumes_from=checkpoint), callbacks=[Unfreezing()]
    )

    pretend_launched()
    players, strategy = TwoPlayers(), CompressedStrategy()
    quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    trainer = pl.Trainer(strategy=strategy, devices=2, max_epochs=1, **quiet)
    trainer.fit(players, DataLoader(rows(192, 0), 8))
    trainer.save_checkpoint(folder / "after.ckpt")
    found["players"] = flat(players.parameters()), strategy.stats()
    found["after"] = flat(
        torch.load(folder / "after.ckpt", weights_only=True)["state_dict"].values()
    )
    return found


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run_ranks(2, scenarios, tmp_path_factory.mktemp("lightning"))


def test_it_continues_from_a_checkpoint_of_stock_ddp(ranks):
    stock, ours = ranks[0]["stock"], ranks[0]["from stock"]
    assert torch.equal(ours.first_weights, stock.last_weights)
    assert ours.stats.steps == 6


def test_the_best_checkpoint_is_of_the_weights_that_were_scored(ranks):
    assert torch.equal(ranks[0]["best"], ranks[0]["chooses"].validated[0])


def test_the_rate_is_logged_under_the_name_of_the_users_optimizer(ranks):
    assert [name for name in ranks[0]["chooses"].logged if name.startswith("lr")] == ["lr-AdamW"]


def test_a_loss_scale_with_clipping_where_one_rank_overflows(ranks):
    assert (ranks[0]["scale"], ranks[1]["scale"] < 2**20) == (2**10, True)
    shown = [found["fp16"] for found in ranks]
    assert all_equal([each.last_weights for each in shown])
    assert 0 < torch.dist(shown[0].first_weights, shown[0].last_weights) < 0.35 * 0.05


def test_two_optimizers_and_a_checkpoint_after_the_fit(ranks):
    weights, stats = zip(*(found["players"] for found in ranks), strict=True)
    assert all_equal([*weights, ranks[0]["after"]])
    assert (stats[0].steps, stats[0].compression_ratio >= 100) == (12, True)


def test_a_layer_that_is_unfrozen_later_trains_and_resumes_exactly(ranks):
    staged = ranks[0]["staged"]
    assert all_equal(
        [each[name].last_weights for each in ranks for name in ("staged", "staged again")]
    )
    layer = slice(32 * 1024)
    assert torch.equal(staged.validated[0][layer], staged.first_weights[layer])
    assert not torch.equal(staged.last_weights[layer], staged.first_weights[layer])


def fail_on_rank_zero(rank, folder):
    pretend_launched()
    saves = ModelCheckpoint(folder, save_on_exception=True, save_last=True)
    changes = {"callbacks": [Emergency(), saves], "default_root_dir": folder}
    with_lightning.train(recipe({"delay": 1}, saves=True), folder, **changes)


def resume(rank, folder, checkpoints):
    return [train("lightning", recipe({}, resumes_from=path), folder).loss for path in checkpoints]


def test_one_rank_alone_saves_checkpoints_in_an_emergency(tmp_path):
    assert isinstance(outcomes(2, fail_on_rank_zero, tmp_path)[0], ValueError)
    checkpoints = [tmp_path / name for name in ("hpc_ckpt_1.ckpt", "epoch=0-step=4.ckpt")]
    for path in checkpoints:
        [state] = torch.load(path, weights_only=True)["optimizer_states"]
        assert state["param_groups"][0]["betas"][0] == 0.9
    assert max(run_ranks(2, resume, tmp_path / "resumed", checkpoints)[0]) < 1  # from 1.39


def test_an_argument_that_would_have_no_effect_is_refused():
    with pytest.raises(SetupError, match="has no argument temperature"):
        CompressedStrategy(temperature=0)
