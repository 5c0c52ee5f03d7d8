"""What gsbp does with more than four replicas, where they share no momentum."""

import pytest
import torch
from torch import nn

from gsbp_ray.compression.gsbp.update_rule import UpdateRule
from gsbp_ray.spec.methods import GsbpOptions
from harness.ranks import run_ranks
from tests.support.scripts import Script, all_equal, flat, mlp

REPLICAS, SIZE, RATE = 16, 12_800, 0.05


def test_it_starts_above_four_replicas_and_shortens_only_steps_that_follow_the_rate():
    parameters = list(mlp().parameters())
    sgd, rprop = torch.optim.SGD(parameters), torch.optim.Rprop(parameters)
    assert [
        UpdateRule.choose(replicas, sgd, GsbpOptions()) for replicas in (2, 4, 10, 16, 1000)
    ] == [
        *[UpdateRule(1, 1)] * 2,
        UpdateRule(0.75, 1.2),
        *[UpdateRule(0.5, 1.4)] * 2,
    ]
    assert UpdateRule.choose(16, rprop, GsbpOptions()) == UpdateRule(1, 1.4)


def wander(rank, restraint):
    """Gradients are noise that ignores the weights, so dense SGD's path is known."""
    model = nn.Linear(SIZE, 1, bias=False)
    nn.init.zeros_(model.weight)
    script = Script("optimizer", model, ratio=100, restraint=restraint, shared_momentum=False)
    alone = torch.zeros_like(model.weight)
    alone_optimizer = torch.optim.SGD([alone], RATE, momentum=0.9)
    noise = torch.Generator().manual_seed(rank)
    for _ in range(30):
        alone.grad = torch.randn(1, SIZE, generator=noise)
        model.weight.grad = alone.grad.clone()
        script.optimizer.step()
        alone_optimizer.step()
    with script.optimizer.shared_weights():
        shared = flat(model)
    rate = script.inner.param_groups[0]["lr"]
    return {"local": flat(model), "shared": shared, "alone": alone.flatten(), "rate": rate}


def stiff_descent(rank, ratio=100, nesterov=True, edge=1, steps=175, **settings):
    """Each value has its own curvature, and the rate times the largest is `edge`."""
    curvature = edge * torch.logspace(-2, 0, SIZE) / RATE
    torch.manual_seed(0)
    model = nn.Linear(SIZE, 1, bias=False)
    inner = torch.optim.SGD(model.parameters(), RATE, momentum=0.9, nesterov=nesterov)
    script = Script("optimizer", model, ratio=ratio, inner=inner, **settings)
    start = script.weights().norm()
    script.train(rank, steps, loss=lambda model, *_: (curvature * model.weight.square()).sum() / 2)
    return float(script.weights().norm() / start)


def everything(rank):
    return (
        wander(rank, True),
        wander(rank, False),
        [stiff_descent(rank, shared_momentum=on) for on in (False, True)],
    )


@pytest.fixture(scope="module")
def ranks():
    on, off, stiff = zip(*run_ranks(REPLICAS, everything), strict=True)
    return {"on": on, "off": off, "stiff": stiff}


def stacked(seen, name):
    return torch.stack([rank[name] for rank in seen])


@pytest.mark.full
def test_where_replicas_disagree_no_update_is_lost(ranks):
    seen = ranks["on"]
    assert all_equal(stacked(seen, "shared"))
    shared, local = seen[0]["shared"], stacked(seen, "local").mean(0)
    dense = stacked(seen, "alone").mean(0)
    assert torch.dist(shared + (local - shared) / 0.5, dense) < 0.02 * dense.norm()
    assert seen[0]["rate"] == RATE


@pytest.mark.full
def test_the_replicas_stay_closer_together(ranks):
    on, off = (stacked(ranks[name], "local").var(0).mean() for name in ("on", "off"))
    assert on < 0.35 * off


@pytest.mark.full
@pytest.mark.parametrize("shared_momentum", [False, True])
def test_stiff_directions_still_converge(ranks, shared_momentum):
    assert ranks["stiff"][0][shared_momentum] < 0.1
