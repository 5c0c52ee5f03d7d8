"""A script that decides from its own rank's weights or gradient decides as it would under DDP."""

import copy
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import clip_grad_norm_

from harness.ranks import run_ranks
from tests.support.scripts import Script, all_equal, batch, flat, loss_of, mlp


def skip_a_step(rank, fault, zeroes, logs, settings):
    script = Script("optimizer", **settings)
    model, optimizer = script.model, script.optimizer
    for step in range(40):
        (model if zeroes == "model" else optimizer).zero_grad(set_to_none=zeroes != "in place")
        is_bad = rank == 1 and step in (20, 21, 39)
        (loss := loss_of(model, rank, step) * (fault if is_bad else 1)).backward()
        if logs == "before":
            dist.all_reduce(loss.detach().clone())
        if fault == torch.inf:
            is_fine = all(p.grad.isfinite().all() for p in model.parameters())
        else:
            is_fine = clip_grad_norm_(model.parameters(), 1) < 100
        if is_fine:
            optimizer.step()
        if logs == "after":
            dist.all_reduce(loss.detach())
    optimizer.finish()
    return flat(model), optimizer.stats().steps, script.test_loss()


@pytest.mark.parametrize(
    ("workers", "fault", "zeroes", "logs", "settings"),
    [
        (2, torch.inf, "optimizer", None, {}),
        (3, 1e4, "model", "after", {}),
        (2, torch.nan, "in place", "before", {"every": 3, "delay": 2}),
        (2, torch.inf, "model", "after", {"method": "topk"}),
        (4, 1e4, "optimizer", "after", {"workers_per_replica": 2}),
    ],
    ids=str,
)
def test_one_rank_may_skip_a_step(workers, fault, zeroes, logs, settings):
    ranks = run_ranks(workers, skip_a_step, fault, zeroes, logs, settings, deadline_s=30)
    weights, steps, losses = zip(*ranks, strict=True)
    assert all_equal(weights)
    assert steps == (40,) * workers
    assert losses[0] < 0.8  # from 1.39


def drop_gradients_on_rank_0(rank, drops):
    script = Script("optimizer")
    for step in range(12):
        script.train(rank, 1, step)
        if drops and rank == 0 and step % 4 == 3:
            loss_of(script.model, 7, step).backward()
    return script.weights(exact=True)


def test_a_gradient_that_was_never_meant_for_a_step_is_no_skipped_one():
    assert all_equal([run_ranks(2, drop_gradients_on_rank_0, drops)[0] for drops in (True, False)])


def with_batch_norm():
    layers = list(mlp())
    return nn.Sequential(layers[0], nn.BatchNorm1d(96), *layers[1:])


def evaluate_by_itself(rank, evaluating, settings):
    script, outputs = Script("optimizer", with_batch_norm(), **settings), []
    for step in range(0, 30, 10):
        script.train(rank, 10, step)
        if rank in evaluating:
            time.sleep(0.05 * (rank == 0))
            script.model.eval()
            if rank == 0:  # which must not end the evaluation there alone
                copy.deepcopy(script.state())
            outputs.append(script.model(batch(9, 9)[0]).detach())
            script.model.train()
    return outputs, copy.deepcopy(script.optimizer.state_dict()["gsbp"])


@pytest.mark.parametrize("settings", [{}, {"every": 3, "delay": 2}], ids=str)
def test_all_ranks_evaluate_one_model_and_that_changes_nothing(settings):
    runs = [run_ranks(3, evaluate_by_itself, ranks, settings) for ranks in ([0, 1, 2], [0], [])]
    assert all_equal([torch.stack(outputs) for outputs, _ in (*runs[0], runs[1][0])])
    for rank in range(3):
        for key in "weights", "buffers":
            for run in runs[:2]:
                torch.testing.assert_close(run[rank][1][key], runs[2][rank][1][key], rtol=0, atol=0)


def edit_while_evaluating(rank):
    script = Script("optimizer").train(rank, 10)
    loss = loss_of(script.model, rank, 10)
    script.model.eval()
    script.model[2].bias.data.fill_(3)
    script.model.train()
    loss.backward()  # autograd has seen no write
    return script.train(rank, 2, first=10).model[2].bias.detach()


def test_an_edit_in_evaluation_mode_stays():
    for bias in run_ranks(2, edit_while_evaluating):
        assert bias.tolist() == pytest.approx([3] * 96, abs=0.2)


def train_in_mode(rank, evaluates):
    script = Script("optimizer", ratio=100)
    for step in range(100):
        script.model.train(not evaluates)
        script.train(rank, 1, step)
    return script.test_loss()


def test_a_script_that_trains_in_evaluation_mode_learns_as_well():
    losses = [run_ranks(2, train_in_mode, evaluates)[0] for evaluates in (True, False)]
    assert losses[0] < 1.1 * losses[1]


def lower_the_rate_at_other_steps(rank):
    script, used = Script("optimizer", restraint=False), []
    script.inner.register_step_pre_hook(lambda own, *_: used.append(own.param_groups[0]["lr"]))
    script.train(rank, 10 + 20 * rank).optimizer.param_groups[0]["lr"] /= 10
    script.train(rank, 30 - 20 * rank)
    return torch.tensor(used)


def test_all_ranks_follow_rank_0s_rate_a_step_later():
    first, second = run_ranks(2, lower_the_rate_at_other_steps)
    assert ((first / second - 1).abs() > 0.02).nonzero().flatten().tolist() == [10, 30]


def swap(rank, way):
    script = Script("optimizer", mlp(width=192), ratio=100)
    model, other = script.model, mlp(seed=5, width=192).state_dict()
    for step in range(0, 30, 10):
        script.train(rank, 10, step)
        model.train(way != "evaluating")
        aside = copy.deepcopy(model.state_dict())
        for state in (other, aside) if way else ():
            if way == "through the state":
                torch._foreach_copy_(list(model.state_dict().values()), list(state.values()))
            else:
                model.load_state_dict(state)
        model.train()
    return script.weights(exact=True), script.optimizer.stats().other_bytes, script.method.uses_gain


@pytest.mark.parametrize("way", ["loading", "evaluating", "through the state"])
def test_a_state_that_is_put_aside_and_back_is_no_edit(way):
    (weights, *totals), (undisturbed, *expected) = (run_ranks(2, swap, w)[0] for w in (way, None))
    assert totals == expected
    assert torch.dist(weights, undisturbed) < 0.05 * torch.dist(weights, flat(mlp(width=192)))
