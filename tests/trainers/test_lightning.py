"""What is particular to Lightning."""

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
from torch.utils.data import DataLoader

from gsbp_ray import SetupError
from gsbp_ray.lightning import CompressedStrategy
from harness.ranks import run_ranks
from harness.trainers import pretend_launched, train, with_lightning
from harness.trainers.recipe import flat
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
        self.freeze(next(module.model.children()))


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
    with pytest.raises(SetupError, match="call fit once for each stage"):
        run(recipe({}), callbacks=[Unfreezing()])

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


def test_an_argument_that_would_have_no_effect_is_refused():
    with pytest.raises(SetupError, match="has no argument temperature"):
        CompressedStrategy(temperature=0)
