"""Checks for `run_checks` that train a small model with `gsbp`, under the rule that a user gets."""

from functools import partial

import torch
import torch.distributed as dist
from torch.nn.functional import cross_entropy

from gsbp_ray import NonFiniteError
from tests.support.scripts import CLASSES, Script, batch, flat, loss_of, mlp

STEPS = 120
ADAMW = partial(torch.optim.AdamW, lr=0.003, fused=True)


def usual_script(rank, device, dtype=torch.float32, make_optimizer=None, ratio=100, **settings):
    model = mlp(seed=rank).to(device, dtype)
    inner = make_optimizer and make_optimizer(model.parameters())
    script = Script("optimizer", model, ratio=ratio, inner=inner, **settings)
    assert script.method.rule.outer_momentum
    return script


def learned_weights(script, highest_loss=0.7):
    """The global ones. The loss starts at 1.39."""
    loss = script.test_loss()
    assert loss < highest_loss, f"the loss is {loss:.3f}"
    return script.weights()


def loss_on_own_classes(model, rank, step):
    inputs, labels = batch(0, step, size=128)
    own, device = labels * dist.get_world_size() // CLASSES == rank, model[0].weight.device
    return cross_entropy(model(inputs[own][:20].to(device)), labels[own][:20].to(device))


def trains(rank, device, **settings):
    return learned_weights(usual_script(rank, device, **settings).train(rank, STEPS))


def trains_on_different_data(rank, device):
    script = usual_script(rank, device).train(rank, STEPS, loss=loss_on_own_classes)
    assert script.method.drift.state_dict()["drift"].any()
    return learned_weights(script)


def keeps_a_mask_and_resumes(rank, device, **plan):
    """Through a portable state, which passes between the ranks on the device."""

    def masked(script, first):
        for step in range(first, first + 10):
            script.train(rank, 1, step).model[2].weight.data[:, ::2] = 0
        return script

    script, resumed = masked(usual_script(rank, device, **plan), 0), usual_script(0, device, **plan)
    resumed.optimizer.load_state_dict(script.optimizer.portable_state_dict(everywhere=True))
    whole, again = (masked(each, 10).weights() for each in (script, resumed))
    assert torch.equal(whole, again)
    assert (whole == 0).sum() == 96 * 48
    return whole


def validates_without_changing_the_run(rank, device):
    plain, validated = (usual_script(rank, device, delay=1).train(rank, 10) for _ in range(2))
    shown = [validated.weights(), validated.weights(exact=True)]
    assert not any(torch.equal(weights, flat(validated.model)) for weights in shown)
    assert torch.equal(*(flat(each.train(rank, 10, 10).model) for each in (plain, validated)))
    return torch.cat(shown)


def skips_an_overflow_under_a_loss_scale(rank, device, **settings):
    script, scaler = usual_script(rank, device, **settings), torch.GradScaler(device.type, 2.0**10)
    for step in range(STEPS):
        script.optimizer.zero_grad()
        with torch.autocast(device.type, torch.float16):
            loss = loss_of(script.model, rank, step)
        scaler.scale(loss * torch.inf if (rank, step) == (1, 30) else loss).backward()
        scaler.step(script.optimizer)
        scaler.update()
    assert scaler.get_scale() == (2.0**9 if rank == 1 else 2.0**10)
    return learned_weights(script)


def reports_nan(rank, device):
    """A GPU's host hears of it a step later, and must still name the right one."""
    script, message = usual_script(rank, device).train(rank, 3), "no error"
    try:
        script.train(rank, 2, loss=lambda *a: loss_of(*a) * (torch.nan if rank == 1 else 1))
    except NonFiniteError as error:
        message = str(error)
    assert "rank 1 hold inf or NaN at step 4" in message, message
    shared = torch.cat(script.method.shared)
    assert shared.isfinite().all()
    return shared


# For any backend and number of ranks.
USUAL_CHECKS = {
    "the usual rule": trains,
    "a delay": partial(trains, delay=1),
    "a period and a delay": partial(trains, every=3, delay=2),
    "auto": partial(trains, ratio="auto"),
    "bf16 weights": partial(trains, dtype=torch.bfloat16),
    "a validation": validates_without_changing_the_run,
    "a mask and a resume": keeps_a_mask_and_resumes,
    "a resume with a round in flight": partial(keeps_a_mask_and_resumes, delay=1),
    "NaN": reports_nan,
}
