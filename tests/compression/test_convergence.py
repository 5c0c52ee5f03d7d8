"""A smooth non-convex problem, with the plain SGD of design/convergence.md, and with momentum."""

import pytest
import torch
from torch import nn

from harness.ranks import run_ranks
from tests.support.scripts import Script

pytestmark = pytest.mark.full

SIZE, STEPS = 12_800, 600
CURVATURE = torch.logspace(-1, 0, SIZE)


def objective(weights):
    return (CURVATURE * torch.log1p(weights.square())).sum()  # concave beyond 1


def gradient_norm(weights):
    return float(torch.func.grad(objective)(weights).norm())


def descend(rank, method, rate, momentum):
    torch.manual_seed(0)
    model = nn.Linear(SIZE, 1, bias=False)
    nn.init.normal_(model.weight, std=2)
    sgd = torch.optim.SGD(model.parameters(), rate * (1 - momentum), momentum)
    script = Script("optimizer", model, method, 100, sgd)
    noise = torch.Generator().manual_seed(rank)

    def noisy(model, *_):
        return objective(model.weight) + (model.weight * torch.randn(SIZE, generator=noise)).sum()

    norms, residuals = [gradient_norm(script.weights())], []
    for _ in range(STEPS // 50):
        norms.append(gradient_norm(script.train(rank, 50, loss=noisy).weights()))
        residuals.append(script.exchange.residual_norm())
    return norms, residuals


@pytest.fixture(scope="module", params=[0, 0.9])
def momentum(request):
    return request.param


@pytest.fixture(scope="module")
def gsbp(momentum):
    return run_ranks(4, descend, "gsbp", 0.05, momentum)[0]


def test_the_gradient_norm_falls_as_dense_sgds_does(gsbp, momentum):
    ours, dense = gsbp[0], run_ranks(4, descend, "dense", 0.05, momentum)[0][0]
    assert ours[-1] < 0.3 * ours[0]
    # The global weights lag by a few steps: never by a whole interval, and not at the floor.
    slack = 1.1 if momentum else 1.02  # the one-bit code of that rule raises the floor by 6%
    assert all(now < before * slack for now, before in zip(ours[2:], dense[1:], strict=False))
    assert ours[-1] == pytest.approx(dense[-1], rel=0.1)


def test_the_residual_stays_bounded_in_proportion_to_the_rate(gsbp, momentum):
    residuals = gsbp[1]
    assert max(residuals) < 1.2 * residuals[0]
    slower = run_ranks(4, descend, "gsbp", 0.005, momentum)[0][1]
    # The first interval, where both runs still see gradients of about the same size.
    assert slower[0] == pytest.approx(residuals[0] / 10, rel=0.3)
