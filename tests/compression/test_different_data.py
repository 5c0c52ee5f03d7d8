"""Replicas whose data differ reach dense training's model, and the others pay nothing for that."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn

from gsbp_ray.compression.gsbp import data_check
from harness.ranks import run_ranks
from tests.compression.test_script_loops import scaled_step
from tests.support.scripts import CLASSES, Script, all_equal, batch, loss_of, mlp

STEPS, SAVED_AT = 300, (27, 140)


def loss_on_own_classes(model, rank, step):
    inputs, labels = batch(0, step, size=128)
    own = labels * dist.get_world_size() // CLASSES == rank
    return nn.functional.cross_entropy(model(inputs[own][:20]), labels[own][:20])


def script_of(name, method="gsbp", **plan):
    model = mlp()
    adamw = torch.optim.AdamW(model.parameters(), 0.002)
    return Script("optimizer", model, method, None, adamw if name == "adamw" else None, **plan)


def drift_of(script):
    return script.method.drift.state_dict()["drift"]


def train_apart(rank, name, plan):
    script, done, saved = script_of(name, **plan), 0, []
    for step in SAVED_AT:
        saved.append(
            copy.deepcopy(script.train(rank, step - done, done, loss_on_own_classes).state())
        )
        done = step
    script.train(rank, STEPS - done, done, loss_on_own_classes)
    resumed = script_of(name, **plan).load(saved[0]).train(rank, 113, 27, loss_on_own_classes)
    torch.testing.assert_close(resumed.state()["model"], saved[1]["model"], rtol=0, atol=0)
    resumed = script_of(name, **plan).load(saved[1]).train(rank, 160, 140, loss_on_own_classes)
    alone = mlp()
    alone.load_state_dict(script.model.state_dict())
    dense = script_of(name, "dense").train(rank, STEPS, loss=loss_on_own_classes)
    losses = script.test_loss(), float(loss_of(alone, 999, 999, 1000).detach()), dense.test_loss()
    return [script.weights(), resumed.weights()], drift_of(script), losses


@pytest.mark.parametrize(
    ("workers", "name", "plan"), [(2, "sgd", {"every": 3, "delay": 1}), (4, "adamw", {})], ids=str
)
def test_divided_classes_train_as_well_as_under_dense_and_one_rank_can_save(workers, name, plan):
    weights, drifts, losses = zip(*run_ranks(workers, train_apart, name, plan), strict=True)
    assert all_equal([tensor for pair in weights for tensor in pair])
    # Two replicas round their drifts alike. Among more, the rounding to bf16 is what is left.
    left = torch.stack(drifts).float().sum(0).norm() / drifts[0].float().norm()
    assert left < (1e-4 if workers == 2 else 0.05)
    for ours, saved_alone, dense in losses:
        assert max(ours, saved_alone) < dense + 0.03


def train_alike(rank, name):
    return drift_of(script_of(name).train(rank, STEPS))


@pytest.mark.parametrize("name", ["sgd", "adamw"])
def test_data_that_are_drawn_alike_get_no_buffer(name):
    assert run_ranks(2, train_alike, name) == [None, None]


def with_a_loss_scale(rank):
    script, scaler = script_of("adamw"), torch.amp.GradScaler("cpu", growth_interval=10)
    for step in range(60):
        scaled_step(script, scaler, rank, step, loss=loss_on_own_classes)
    assert drift_of(script).any()
    return script.weights(), script_of("adamw").train(rank, 60, loss=loss_on_own_classes).weights()


def test_a_loss_scale_changes_nothing():
    assert all_equal(run_ranks(2, with_a_loss_scale)[0])


def with_own_heads(rank):
    """Each head has a gradient on one rank only."""
    torch.manual_seed(0)
    model = nn.ModuleList([mlp()[:4], nn.Linear(96, 4), nn.Linear(96, 4)])

    def loss(model, rank, step, size=32):
        inputs, labels = batch(0, step, size)
        return nn.functional.cross_entropy(model[1 + rank](model[0](inputs)), (labels + rank) % 4)

    inner = torch.optim.AdamW(model.parameters(), 0.002)
    with pytest.MonkeyPatch.context() as patch:
        # The heads soon absorb what differs, so the check alone would not begin the correction.
        patch.setattr(data_check, "LEAST_CORRELATION", -1)
        script = Script("optimizer", model, ratio=100, inner=inner).train(rank, STEPS, loss=loss)
    script.optimizer.finish()
    return drift_of(script) is not None, float(loss(model, rank, 999, 1000).detach())


def test_a_parameter_that_one_rank_alone_uses_goes_on_learning():
    for is_corrected, loss in run_ranks(2, with_own_heads):
        assert is_corrected
        assert loss < 0.2


def with_a_fixed_mask(rank):
    model = mlp()
    mask = torch.rand(96, 96) < 0.5
    model[2].weight.data *= mask
    model[2].weight.register_hook(lambda gradient: gradient * mask)
    script = Script("optimizer", model, ratio=100).train(rank, 100, loss=loss_on_own_classes)
    assert drift_of(script).any()
    own = model[2].weight.detach().clone()
    script.optimizer.finish()
    return own[~mask], model[2].weight.detach()[~mask]


def test_the_correction_leaves_masked_weights_at_zero():
    assert not any(part.any() for parts in run_ranks(2, with_a_fixed_mask) for part in parts)
