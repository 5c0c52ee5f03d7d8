"""What the tests' sites run."""

import time
from itertools import count
from types import SimpleNamespace

import torch

import gsbp_ray
from gsbp_ray.exchange.hub.pacing import Pacing
from harness.service import wait_until
from harness.sites import entries_in
from tests.support.scripts import all_equal, loss_of, mlp


def adamw(model):
    return torch.optim.AdamW(model.parameters(), 3e-3)


def sgd(model):
    return torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)


def keep_lockstep():
    """This process's site never answers by the clock, so its run repeats even on busy cores."""
    Pacing.answer_by = lambda *_: None


def train(
    code,
    steps=150,
    *,
    until=None,
    make_model=mlp,
    make_optimizer=adamw,
    step_s=0,
    data=None,
    loss=loss_of,
    before_step=None,
    after_step=None,
    **settings,
):
    """For `steps`, or `until` that file exists. A hook takes the run's objects and the step."""
    model = make_model()
    inner = make_optimizer(model)
    optimizer = gsbp_ray.CompressedOptimizer(inner, model, join=code, **{"ratio": 20} | settings)
    run = SimpleNamespace(model=model, inner=inner, optimizer=optimizer, notes=[])
    ends = []
    for step in count(1) if until else range(1, steps + 1):
        if optimizer.finished or (until and until.exists()):
            break
        if before_step:
            before_step(run, step)
        time.sleep(step_s)
        optimizer.zero_grad()
        loss(model, optimizer.site if data is None else data, step).backward()
        optimizer.step()
        ends.append(time.monotonic())
        if after_step:
            after_step(run, step)
    optimizer.finish()
    return SimpleNamespace(
        site=optimizer.site,
        state=model.state_dict(),
        loss=float(loss_of(model.eval(), 999, 999, 1000).detach()),
        stats=optimizer.stats(),
        decisions=optimizer.decisions(),
        step_ends=ends,
        notes=run.notes,
    )


@torch.no_grad()
def clamp(run, step):
    run.model[0].weight.clamp_(-0.1, 0.1)


def clamp_and_await_rounds(folder, last_step, rounds, run, step):
    """As a script that evaluates before it finishes, while another site steps on."""

    def closed():
        return sum(entry["kind"] == "round" for entry in entries_in(folder.path))

    clamp(run, step)
    if step == last_step:
        known = closed()
        wait_until(lambda: closed() >= known + rounds)


def final_results(hub, sites):
    """Once it is clear that they and the hub's folder hold the same weights, bit for bit."""
    results = [site.result() for site in sites]
    hub.process.result()
    states = [hub.weights(), *(result.state for result in results)]
    assert states[0].keys() == states[1].keys()
    for name in states[0]:
        assert all_equal([state[name] for state in states]), name
    return results
