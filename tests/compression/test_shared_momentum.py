"""Momentum in the exchange, in place of most of each replica's own."""

import dataclasses

import pytest
import torch
from torch import nn

from gsbp_ray.compression.gsbp import update_rule
from gsbp_ray.compression.gsbp.update_rule import UpdateRule
from gsbp_ray.compression.replica.optimizer_chain import OptimizerChain
from gsbp_ray.spec.decisions import RoundPlan
from gsbp_ray.spec.methods import GsbpOptions
from harness.ranks import run_ranks
from tests.compression.test_update_rule import stiff_descent
from tests.support.marks import needs_muon
from tests.support.scripts import Script, all_equal, mlp

SIZE, RATE = 12_800, 0.05


def rule_for(optimizer, replicas=4, **options):
    return UpdateRule.choose(replicas, optimizer, GsbpOptions(**options))


def test_only_optimizers_with_momentum_to_hand_over_share_it():
    weights = list(mlp().parameters())
    sgd, adamw = torch.optim.SGD(weights, momentum=0.9), torch.optim.AdamW(weights)
    assert [rule_for(adamw, replicas).outer_momentum for replicas in (2, 4, 5)] == [0.7, 0.7, 0.9]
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
    with rule_for(sgd).local_step(sgd, 0):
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
    with rule.local_step(adamw, 10):
        assert float(group["lr"]) == pytest.approx(0.0051)
        assert group["betas"] == (pytest.approx(0.5), 0.999)
        decay = rule.residual_gain * float(group["lr"]) * group["weight_decay"]
        assert decay == pytest.approx(0.01 * 0.1)
    assert all(group[key] is value for key, value in before.items())


@pytest.mark.parametrize(
    ("own", "replicas", "local"),
    [(0.98, 2, 0.98), (0.98, 4, 0.995), (0.95, 100, 0.999), (0.9999, 4, 0.9999)],
)
def test_a_replicas_second_moment_covers_as_many_samples_as_denses(own, replicas, local):
    adamw = torch.optim.AdamW(mlp().parameters(), betas=(0.9, own))
    with rule_for(adamw, replicas).local_step(adamw, 10, replicas):
        assert adamw.param_groups[0]["betas"][1] == pytest.approx(local)
    assert adamw.param_groups[0]["betas"] == (0.9, own)


@pytest.mark.parametrize(("steps", "gain"), [(9, 1.456), (124, 2.1), (249, 2.8), (5000, 2.8)])
def test_on_many_replicas_adams_gain_rises_and_the_decay_stays_as_asked(steps, gain):
    adamw = torch.optim.AdamW(mlp().parameters(), lr=0.01, weight_decay=0.1)
    [group], rule = adamw.param_groups, rule_for(adamw, 8)
    with rule.local_step(adamw, steps):
        in_all = rule.residual_gain * group["lr"]
        assert (in_all, in_all * group["weight_decay"]) == pytest.approx((0.01 * gain, 0.001))


def noisy_stiff_descent(rank, plan):
    """Local steps alone reach the optimum, so a landing that goes further only oscillates."""
    torch.manual_seed(0)
    model, optimum = nn.Linear(SIZE, 1, bias=False), torch.randn(SIZE)
    adam = torch.optim.Adam(model.parameters(), 0.02)
    script = Script("optimizer", model, inner=adam, **plan._asdict())
    noise = torch.Generator().manual_seed(rank)
    for _ in range(400):
        gradient = model.weight.detach() - optimum + 0.05 * torch.randn(SIZE, generator=noise)
        model.weight.grad = gradient
        script.optimizer.step()
    return float((script.weights() - optimum).square().mean().sqrt())


def descend_late_and_seldom(rank):
    plans = RoundPlan(100, every=4, delay=0), RoundPlan(100, every=1, delay=1)
    return [noisy_stiff_descent(rank, plan) for plan in plans]


def test_on_many_replicas_a_period_or_a_delay_does_not_oscillate():
    # With the whole overshoot, both stay more than a step of 0.02 away.
    assert max(run_ranks(5, descend_late_and_seldom)[0]) < 0.015


def with_muon(model):
    matrices, others = ([p for p in model.parameters() if p.dim() == n] for n in (2, 1))
    muon = torch.optim.Muon(matrices, 0.01, weight_decay=0.1)
    return OptimizerChain([muon, torch.optim.AdamW(others, 0.01)])


@needs_muon
def test_muon_beside_adamw_shares_its_momentum_and_decays_as_asked():
    rule = rule_for(chain := with_muon(mlp()))
    assert rule == rule_for(torch.optim.AdamW(mlp().parameters()))
    muon, adamw = chain.param_groups
    with rule.local_step(chain, 10, 4):
        assert (muon["momentum"], adamw["betas"][0]) == pytest.approx((0.8, 0.5))
        assert muon["lr"] == adamw["lr"] == pytest.approx(0.0051)
        for group, asked in (muon, 0.1), (adamw, 0.01):
            decay = rule.residual_gain * group["lr"] * group["weight_decay"]
            assert decay == pytest.approx(0.01 * asked)
    assert (muon["momentum"], muon["lr"]) == (0.95, 0.01)


def test_a_group_with_muon_and_adam_in_one_hands_over_both_momenta_or_neither():
    as_timms = OwnAdamW(mlp().parameters(), momentum=0.95, ns_steps=5)
    with rule_for(as_timms).local_step(as_timms, 10):
        [group] = as_timms.param_groups
        assert (group["momentum"], group["betas"][0]) == pytest.approx((0.8, 0.5))
    settings = {"lr": 0.01, "momentum": 0.95, "ns_steps": 5, "adamw_betas": (0.9, 0.95)}
    assert rule_for(torch.optim.Optimizer(mlp().parameters(), settings)) == UpdateRule()


class OwnAdamW(torch.optim.Optimizer):
    """As a third party writes one."""

    def __init__(self, weights, **more):
        super().__init__(weights, {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8} | more)

    def step(self, closure=None):
        for group in self.param_groups:
            (first, second), rate = group["betas"], group["lr"]
            for weight in group["params"]:
                state = self.state[weight]
                step = state["step"] = state.get("step", 0) + 1
                mean = state.setdefault("mean", torch.zeros_like(weight))
                square = state.setdefault("square", torch.zeros_like(weight))
                mean.lerp_(weight.grad, 1 - first)
                square.lerp_(weight.grad.square(), 1 - second)
                size = (square / (1 - second**step)).sqrt() + group["eps"]
                weight.data -= rate * mean / (1 - first**step) / size


def loss_with(rank, make_optimizer):
    model = mlp()
    script = Script("optimizer", model, ratio=100, inner=make_optimizer(model.parameters()))
    return script.train(rank, 60).test_loss()


def test_a_third_partys_adamw_learns_as_torchs_does():
    own, torchs = (run_ranks(2, loss_with, kind)[0] for kind in (OwnAdamW, torch.optim.Adam))
    assert own == pytest.approx(torchs, rel=0.02)
    assert rule_for(OwnAdamW(mlp().parameters(), trust_clip=True)) == UpdateRule(), "as LAMB"


def progress(rank, method):
    """How far the loss has fallen after 1, 2, 4, 8, 16 and 32 steps."""
    model = mlp()
    script = Script("optimizer", model, method, None, torch.optim.AdamW(model.parameters()))
    start, fallen = script.test_loss(), []
    for first in 0, 1, 2, 4, 8, 16:
        fallen.append(start - script.train(rank, max(first, 1), first=first).test_loss())
    return torch.tensor(fallen)


# Adam's first steps are signs, whose mean over more replicas is shorter.
@pytest.mark.parametrize(("replicas", "share"), [(2, 0.75), (5, 0.55)])
def test_a_run_of_any_length_ends_about_as_well_as_dense(replicas, share):
    ours, dense = (run_ranks(replicas, progress, m)[0] for m in ("gsbp", "dense"))
    assert (ours > share * dense).all(), ours / dense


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
    # A restart drops a block's momentum on purpose, and late rounds bring about more restarts.
    dropped = (0.055 if delay else 0.015) if may_restart else 0.002
    assert torch.dist(weights[0], dense) < dropped * dense.norm()
    assert max(residuals) < 0.01 * dense.norm()
