"""Momentum in the exchange, in place of most of each replica's own."""

import copy
import dataclasses
import pickle
import warnings

import pytest
import torch
from torch import nn

from gsbp_ray.compression.gsbp import update_rule
from gsbp_ray.compression.gsbp.update_rule import UpdateRule
from gsbp_ray.spec.methods import GsbpOptions
from harness.ranks import run_ranks
from tests.compression.test_update_rule import stiff_descent
from tests.support.scripts import Script, all_equal, flat, mlp

SIZE, RATE = 12_800, 0.05


def rule_for(optimizer, replicas=4, **options):
    return UpdateRule.choose(replicas, optimizer, GsbpOptions(**options))


def test_only_optimizers_with_momentum_to_hand_over_share_it():
    weights = list(mlp().parameters())
    sgd, adamw = torch.optim.SGD(weights, momentum=0.9), torch.optim.AdamW(weights)
    assert [rule_for(adamw, replicas).outer_momentum for replicas in (2, 4, 5)] == [0.7, 0.7, 0.8]
    assert rule_for(sgd).outer_momentum == 0.8
    damped = torch.optim.SGD(weights, momentum=0.9, dampening=0.9)
    others = torch.optim.SGD(weights), damped, torch.optim.Adam(weights, betas=(0.5, 0.9))
    for optimizer in (*others, torch.optim.RMSprop(weights, momentum=0.9)):
        assert rule_for(optimizer) == UpdateRule()
    assert rule_for(sgd, shared_momentum=False) == UpdateRule()
    assert rule_for(sgd, 16, restraint=False) == UpdateRule()


@pytest.mark.parametrize("momentum", [0.85, 0.9, 0.99])
def test_sgd_hands_over_a_part_of_its_momentum_and_goes_as_far_in_all(momentum):
    sgd = torch.optim.SGD(mlp().parameters(), lr=0.1, momentum=momentum)
    with rule_for(sgd).local_step(sgd):
        [group] = sgd.param_groups
        assert (group["lr"], group["nesterov"]) == (pytest.approx(0.07), False)
        in_all = group["lr"] / (1 - group["momentum"]) / (1 - 0.8)
        assert in_all == pytest.approx(0.1 / (1 - momentum))
    assert UpdateRule.choose(4, sgd, GsbpOptions(), lowest_ratio=50) == UpdateRule()


def stiff_descents(rank, plans):
    """Dense SGD diverges past 3.8 with plain momentum, and past 1.36 with Nesterov's."""
    edges = (False, 1.5), (False, 3.4), (True, 1.3)
    return [
        stiff_descent(rank, nesterov=nesterov, edge=edge, steps=300, **plan)
        for plan in plans
        for nesterov, edge in edges
    ]


@pytest.mark.full
@pytest.mark.parametrize(
    ("replicas", "plans"),
    [(2, [{}, {"every": 8}, {"ratio": 30}]), (3, [{}, {"ratio": 70, "delay": 1}])],
)
def test_sgd_converges_along_directions_nearly_as_stiff_as_dense_could_bear(replicas, plans):
    assert max(run_ranks(replicas, stiff_descents, plans)[0]) < 0.1


def least_squares(rank, share_of_limit):
    """Each replica has samples of its own, whose stiff directions run across the blocks."""
    torch.manual_seed(0)
    inputs, truth = torch.randn(2, 512, 128), torch.randn(128, 100) / 16
    curvature = torch.linalg.matrix_norm(inputs.flatten(0, 1), 2).item() ** 2 / 1024
    model, own = nn.Linear(128, 100, bias=False), inputs[rank]
    sgd = torch.optim.SGD(model.parameters(), share_of_limit * 3.8 / curvature, 0.9)
    script = Script("optimizer", model, ratio=100, inner=sgd)
    script.train(rank, 100, loss=lambda *_: (model(own) - own @ truth).square().sum(1).mean() / 2)
    return float(torch.dist(script.weights(), truth.T.flatten()) / truth.norm())


@pytest.mark.parametrize("share_of_limit", [0.4, 0.8])
def test_least_squares_converges_near_the_rate_at_which_dense_diverges(share_of_limit):
    assert run_ranks(2, least_squares, share_of_limit)[0] < 0.05


def test_the_users_own_numbers_are_back_after_a_step():
    adamw = torch.optim.AdamW(mlp().parameters(), lr=torch.tensor(0.01), weight_decay=0.1)
    [group], rule = adamw.param_groups, rule_for(adamw)
    before = dict(group)
    with rule.local_step(adamw):
        assert float(group["lr"]) == pytest.approx(0.0051)
        assert group["betas"] == (pytest.approx(0.5), 0.999)
        decay = rule.residual_gain * float(group["lr"]) * group["weight_decay"]
        assert decay == pytest.approx(0.01 * 0.1)
    assert all(group[key] is value for key, value in before.items())


def push_and_rest(rank, delay, may_restart):
    """Gradients that ignore the weights, and then none: dense SGD's end is known."""
    if not may_restart:
        update_rule._SGD = dataclasses.replace(update_rule._SGD, cooldown=0)
    model = nn.Linear(SIZE, 1, bias=False)
    nn.init.zeros_(model.weight)
    script = Script("optimizer", model, ratio=100, delay=delay)
    noise, pushed = torch.Generator().manual_seed(rank), torch.zeros(SIZE)
    agreed = torch.randn(SIZE, generator=torch.Generator().manual_seed(99))
    agreed[: SIZE // 2] = agreed[: SIZE // 2].sign()  # flat blocks tempt an overshoot to grow
    for step in range(400):
        gradient = agreed + (torch.arange(SIZE) % 256 < 128) * torch.randn(SIZE, generator=noise)
        pushed += gradient * (step < 10)
        model.weight.grad = gradient[None] * (step < 10)
        script.optimizer.step()
    return script.weights(), pushed, script.exchange.residual_norm()


@pytest.mark.parametrize("may_restart", [False, True])
@pytest.mark.parametrize(("replicas", "delay"), [(2, 0), (2, 2), (5, 1)])
def test_sgd_ends_where_dense_sgd_would_and_the_residuals_die_away(replicas, delay, may_restart):
    weights, pushed, residuals = zip(
        *run_ranks(replicas, push_and_rest, delay, may_restart), strict=True
    )
    dense = -RATE / (1 - 0.9) * torch.stack(pushed).mean(0)
    assert all_equal(weights)
    # Only a restart drops anything, which here is up to 5.2%.
    assert torch.dist(weights[0], dense) < (0.06 if may_restart else 0.01) * dense.norm()
    assert max(residuals) < 0.01 * dense.norm()


def edit(rank, how, **options):
    script = Script("optimizer", ratio=100, **options).train(rank, 3)
    pickle.dumps(copy.deepcopy(script.model))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if how == "in place":
            script.model[2].weight.data.zero_()
        elif how == "load" or (how == "load alone" and rank == 0):
            script.model.load_state_dict(mlp(seed=5).state_dict())
        elif how == "load to evaluate":
            with script.exchange.global_weights():
                script.model.load_state_dict(mlp(seed=5).state_dict())
        script.train(rank, 2, first=3)
    return [str(warning.message) for warning in caught], script.weights()


def edit_in_every_way(rank):
    ways = "none", "in place", "load", "load alone", "load to evaluate"
    return {how: edit(rank, how) for how in ways}, edit(rank, "in place", restraint=False)[0]


def test_an_edit_that_the_momentum_would_carry_further_gets_a_warning():
    (seen, unrestrained), (other, _) = run_ranks(2, edit_in_every_way)
    warned = {
        how: ["5.00 times as far" in text for text in said] for how, (said, _) in seen.items()
    }
    assert {how: said for how, said in warned.items() if said} == {
        "in place": [True],
        "load alone": [True],
    }
    assert unrestrained == []
    assert all(torch.equal(seen[how][1], other[how][1]) for how in seen)
    assert torch.equal(seen["load to evaluate"][1], seen["none"][1])
    loaded = flat(mlp(seed=5))
    assert torch.dist(seen["load"][1], loaded) < 0.02 * torch.dist(seen["none"][1], loaded)
