"""The properties that the convergence argument rests on, over real processes."""

import math

import pytest
import torch
import torch.distributed as dist
from torch import nn

import gsbp_ray
from gsbp_ray.compression.gsbp import shared_state
from gsbp_ray.compression.gsbp.kernels import reference
from harness.ranks import outcomes, run_ranks
from tests.support.scripts import CLASSES, INPUTS, Script, all_equal, flat, loss_of, mlp

WORKERS = [1, 2, 3, 4]


def awkward_model():
    """With tensors smaller than a block, a zero-initialised layer and an unused one."""
    model = mlp(width=101)
    nn.init.zeros_(model[-1].weight)
    model[0].unused = nn.Linear(20, 10)
    return model


def heading(script):
    """Where this replica's weights are heading: y_i of design/convergence.md."""
    local = flat(script.model).double()
    if dist.get_world_size() == 1:
        return local
    state, rule = script.method.state, script.method.rule
    if not rule.outer_momentum:
        return local
    shared, velocity = state["shared_weights"].double(), state["velocity"].double()
    return shared + rule.residual_gain * (local - shared) - rule.velocity_gain * velocity


def watch_training(rank, options, steps=80):
    """With AdamW, since a restart under SGD drops momentum on purpose."""
    model = awkward_model()
    script = Script(
        "optimizer",
        model,
        ratio=100,
        inner=torch.optim.AdamW(model.parameters(), 0.005, weight_decay=0),
        **options,
    )
    warmup = torch.optim.lr_scheduler.LambdaLR(script.optimizer, lambda step: min(step / 30, 1))
    seen = {"before": [], "after": [], "global": [], "velocity": [], "oldest": 0}
    seen["unused_at_start"] = flat(script.model[0].unused)
    script.inner.register_step_post_hook(lambda *_: seen["before"].append(heading(script)))
    for step in range(steps):
        script.train(rank, 1, first=step)
        warmup.step()
        seen["after"].append(heading(script))
        seen["velocity"].append(script.method.state.get("velocity", torch.zeros(1)).double())
        seen["global"].append(script.weights())
        if dist.get_world_size() > 1:
            seen["oldest"] = max(seen["oldest"], int(script.method.state["age"].max()))
            method = script.method
            drawn = method.budget().load_of(method.plan).blocks
            seen["cycle"] = method.shared_state.blocks.count / drawn
    with script.exchange.global_weights():
        seen["unused_at_end"] = flat(script.model[0].unused)
    seen["gain"] = script.method.rule.residual_gain if dist.get_world_size() > 1 else 1
    seen["velocity_gain"] = script.method.rule.velocity_gain if dist.get_world_size() > 1 else 0
    return seen | {"loss": script.test_loss(), "stats": script.exchange.stats()}


CASES = [(workers, {}) for workers in (*WORKERS, 5)]
CASES += [(3, {"shared_momentum": False}), (5, {"delay": 1}), (2, {"every": 2})]


@pytest.fixture(scope="module", params=CASES, ids=str)
def ranks(request):
    workers, options = request.param
    return run_ranks(workers, watch_training, options)


def test_global_weights_are_bit_identical_after_every_step(ranks):
    assert all_equal([torch.stack(seen["global"]) for seen in ranks])
    assert not torch.equal(ranks[0]["global"][0], ranks[0]["global"][-1])


def test_an_exchange_leaves_the_mean_of_where_the_replicas_are_heading_unchanged(ranks):
    before, after = (
        torch.stack([torch.stack(seen[moment]) for seen in ranks]).double()
        for moment in ("before", "after")
    )
    # The weights' own rounding, which the outer momentum multiplies by up to 7; and its own.
    gain, velocity = ranks[0]["gain"], torch.stack(ranks[0]["velocity"])
    rounding = gain * 1e-7 + ranks[0]["velocity_gain"] * 2**-8 * velocity.abs()
    assert ((after.mean(0) - before.mean(0)).abs() <= rounding).all()
    moved = (after - before).abs().max()
    assert moved > 1e-3 if len(ranks) > 1 else moved == 0


def test_no_block_starves_after_a_start_at_rate_zero(ranks):
    seen = ranks[0]
    if len(ranks) == 1:
        assert all_equal([torch.stack(seen["global"]).double(), torch.stack(seen["after"])])
    else:
        assert seen["oldest"] <= math.ceil(3 * seen["cycle"]) + math.ceil(seen["cycle"])
    assert seen["loss"] < 0.5 * math.log(CLASSES), "the global weights have kept up"


def test_all_zero_blocks_do_not_drift(ranks):
    assert torch.equal(ranks[0]["unused_at_end"], ranks[0]["unused_at_start"])


def test_the_ratio_is_met_and_the_budget_is_used(ranks):
    stats, workers, size = ranks[0]["stats"], len(ranks), len(ranks[0]["global"][0])
    assert stats.dense_bytes == 80 * 2 * (workers - 1) * 4 * size // workers
    assert 100 <= stats.compression_ratio < 115 if workers > 1 else stats.compression_ratio is None


def train_with(rank, oracle):
    if oracle:
        shared_state.kernels_for = lambda device: reference
    ratio = 20 if dist.get_world_size() in (3, 4) else 100  # where SGD shares its momentum
    return Script("optimizer", awkward_model(), ratio=ratio).train(rank, 12).weights()


@pytest.mark.parametrize("workers", [*WORKERS[1:], 5])
def test_training_with_the_oracle_gives_the_same_weights(workers):
    fused, oracle = (run_ranks(workers, train_with, oracle)[0] for oracle in (False, True))
    torch.testing.assert_close(fused, oracle)


def ratios_by_step(rank, form):
    script = Script(form, ratio=100)
    return [script.train(rank, 1).exchange.stats().compression_ratio for _ in range(5)]


@pytest.mark.parametrize("form", ["optimizer", "hook"])
def test_the_budget_holds_from_the_first_step(form):
    assert min(run_ranks(3, ratios_by_step, form)[0]) >= 100


def reach(rank, ratio):
    return Script("optimizer", ratio=ratio).train(rank, 20).exchange.stats().compression_ratio


def test_a_ratio_out_of_reach_is_refused_and_the_named_one_works():
    refusal = outcomes(2, reach, 100_000)[0]
    assert isinstance(refusal, gsbp_ray.SetupError)
    named = float(str(refusal).split("the most it can reach is ")[1].split(". ")[0])
    assert run_ranks(2, reach, named)[0] >= named
    assert isinstance(outcomes(2, reach, named + 1)[0], gsbp_ray.SetupError)


def test_a_low_ratio_sends_every_block_in_every_step():
    assert run_ranks(2, reach, 2)[0] == pytest.approx(15.5, abs=0.6)


def evaluate_midway(rank, evaluates):
    torch.manual_seed(0)
    script = Script("optimizer", nn.Sequential(nn.BatchNorm1d(INPUTS), mlp())).train(rank, 5)
    local_mean, shared_mean = script.model[0].running_mean.clone(), None
    if evaluates:
        with script.exchange.global_weights():
            shared_mean = script.model[0].running_mean.clone()
            loss_of(script.model, rank, 99)  # moves the statistics
    script.train(rank, 5, first=5)
    return local_mean, shared_mean, torch.cat([flat(script.model), script.model[0].running_mean])


def test_global_weights_average_batch_norm_and_leave_no_trace():
    local, shared, final = zip(*run_ranks(2, evaluate_midway, True), strict=True)
    assert all_equal([*shared, (local[0] + local[1]) / 2])
    undisturbed = [seen[2] for seen in run_ranks(2, evaluate_midway, False)]
    assert torch.equal(torch.stack(final), torch.stack(undisturbed))
