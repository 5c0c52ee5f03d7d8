"""What real scripts do in their training loops."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from harness.ranks import outcomes, run_ranks
from tests.support.scripts import FORMS, Script, all_equal, batch, flat, loss_of, mlp

# With both kinds of method in the optimizer form: one works on weights, the other on gradients.
PATHS = [("optimizer", "gsbp"), ("optimizer", "topk"), ("hook", "topk")]
every_path = pytest.mark.parametrize(("form", "method"), PATHS)


def scaled_step(script, scaler, rank, step, overflows=False, unscales=False, loss=loss_of):
    script.optimizer.zero_grad()
    loss = loss(script.module, rank, step)
    scaler.scale(loss * torch.inf if overflows else loss).backward()
    if unscales:
        scaler.unscale_(script.optimizer)
    scaler.step(script.optimizer)
    scaler.update()


def with_changing_scale(rank, form, method, unscales, fused):
    def script(**options):
        model = mlp()
        inner = torch.optim.SGD(model.parameters(), 0.05, fused=fused)
        return Script(form, model, method, 20, inner, **options)

    plain = script().train(rank, 12).weights()
    scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=2)
    scaled = script(scaler=scaler) if form == "hook" else script()
    for step in range(12):
        scaled_step(scaled, scaler, rank, step, unscales=unscales)
    assert scaler.get_scale() == 256
    return plain, scaled.weights()


@every_path
@pytest.mark.parametrize(("unscales", "fused"), [(False, False), (True, False), (False, True)])
def test_a_changing_loss_scale_changes_nothing(form, method, unscales, fused):
    assert all_equal(run_ranks(2, with_changing_scale, form, method, unscales, fused)[0])


def one_rank_overflows(rank, form, method, **options):
    scaler = torch.amp.GradScaler("cpu")
    script = Script(form, method=method, **options, **{"scaler": scaler} if form == "hook" else {})
    for step in range(10):
        scaled_step(script, scaler, rank, step, overflows=(rank, step) == (1, 4))
    momenta = [state["momentum_buffer"] for state in script.inner.state.values()]
    tensors = [flat(script.model), *momenta, *script.method.state.values()]
    assert all(tensor.isfinite().all() for tensor in tensors)

    # The same run without a scaler, leaving out what should have been skipped.
    expected = Script(form, method=method, **options).train(rank, 4)
    if (form, method) == ("optimizer", "gsbp"):
        # Only the replica that overflowed skips its local step.
        expected.optimizer.zero_grad()
        if rank not in ((0, 1) if options else (1,)):
            loss_of(expected.module, rank, 4).backward()
        expected.optimizer.step()
    return script.weights(), expected.train(rank, 5, first=5).weights()


@pytest.mark.parametrize(("form", "method"), [*PATHS, ("hook", "dense")])
def test_one_rank_alone_overflows(form, method):
    assert all_equal([w for pair in run_ranks(2, one_rank_overflows, form, method) for w in pair])


@every_path
def test_one_worker_of_a_node_overflows(form, method):
    ranks = run_ranks(4, one_rank_overflows, form, method, workers_per_replica=2)
    assert all_equal([weights for pair in ranks for weights in pair])


def overflow_unannounced(rank):
    script, scaler = Script("hook"), torch.amp.GradScaler("cpu")
    for step in range(60):
        scaled_step(script, scaler, rank, step, overflows=(rank, step) == (1, 20))
    return script.weights(), scaler.get_scale(), script.test_loss()


def test_a_hook_that_is_not_shown_the_scaler_passes_an_overflow_to_all_ranks():
    weights, scales, losses = zip(*run_ranks(2, overflow_unannounced), strict=True)
    assert all_equal(weights)
    assert scales == (2**15, 2**15)
    assert losses[0] < 0.4


def accumulate(rank, form, method):
    def half(module, step, index):
        inputs, labels = (tensor.chunk(2)[index] for tensor in batch(rank, step))
        return nn.functional.cross_entropy(module(inputs), labels) / 2

    script = Script(form, method=method)
    for step in range(3):
        script.optimizer.zero_grad()
        with script.module.no_sync() if form == "hook" else nullcontext():
            half(script.module, step, 0).backward()
        half(script.module, step, 1).backward()
        script.optimizer.step()
    whole = Script(form, method=method).train(rank, 3)
    assert script.exchange.stats().bytes_sent == whole.exchange.stats().bytes_sent
    return script.weights(), whole.weights()


@every_path
def test_accumulated_gradients_equal_one_larger_batch(form, method):
    torch.testing.assert_close(*run_ranks(2, accumulate, form, method)[0])


def clip(rank, form, method):
    model = mlp()
    script = Script(form, model, method, 20, torch.optim.SGD(model.parameters(), lr=1))
    start = flat(model)
    for step in range(10):
        script.optimizer.zero_grad()
        (1000 * loss_of(script.module, rank, step)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        script.optimizer.step()
    return script.weights() - start


@every_path
def test_clipping_bounds_the_distance_travelled(form, method):
    moves = run_ranks(2, clip, form, method)
    assert all_equal(moves)
    assert 0.005 < moves[0].norm() <= 10 * 0.01


def schedule_groups(rank, form, method, on_inner):
    model = mlp()
    groups = [{"params": model[0].parameters(), "lr": 0.0}, {"params": model[2:].parameters()}]
    script = Script(form, model, method, 20, torch.optim.AdamW(groups, lr=0.01))
    scheduled = script.inner if on_inner else script.optimizer
    schedule = torch.optim.lr_scheduler.StepLR(scheduled, step_size=10, gamma=0.5)
    held = flat(model[0])
    for step in range(40):
        if step == 20:
            script.optimizer.load_state_dict(script.optimizer.state_dict())
        script.train(rank, 1, step)
        schedule.step()
    assert [group["lr"] for group in script.inner.param_groups] == [0, 0.01 / 16]
    assert torch.equal(flat(model[0]), held)
    assert script.test_loss() < 1  # from 1.39
    return script.weights()


@every_path
def test_schedulers_and_parameter_groups(form, method):
    ranks = [run_ranks(2, schedule_groups, form, method, on_inner) for on_inner in (False, True)]
    assert all_equal([*ranks[0], *ranks[1]])


def schedules_part(rank):
    script = Script("optimizer").train(rank, 3)
    script.inner.param_groups[0]["lr"] /= 1 + rank  # as ReduceLROnPlateau on a local loss does
    return script.train(rank, 10, first=3).weights()


def test_gsbp_stays_in_step_when_the_ranks_schedules_part():
    assert all_equal(run_ranks(2, schedules_part))


def with_closure(rank, form, method):
    script = Script(form, method=method)
    for step in range(5):

        def closure(step=step):
            script.optimizer.zero_grad()
            loss = loss_of(script.module, rank, step)
            loss.backward()
            return loss

        assert script.optimizer.step(closure) > 0
    return script.weights(), Script(form, method=method).train(rank, 5).weights()


@every_path
def test_a_closure_equals_a_plain_step(form, method):
    assert all_equal(run_ranks(2, with_closure, form, method)[0])


def lbfgs(rank, method):
    model = mlp()
    return Script("optimizer", model, method, 20, torch.optim.LBFGS(model.parameters()))


def test_lbfgs_is_refused_where_gradients_are_averaged():
    assert "LBFGS cannot work on averaged" in str(outcomes(2, lbfgs, "topk")[0])


def compiled(rank, form, backend):
    model = mlp()
    script = Script(form, torch.compile(model, backend=backend) if form == "optimizer" else model)
    if form == "hook":
        script.module = torch.compile(script.module, backend=backend)
    else:
        script.optimizer.step = torch.compile(script.optimizer.step, backend=backend)
    return script.train(rank, 4).weights(), Script(form).train(rank, 4).weights()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.full)])
def test_torch_compile(form, backend):
    ranks = run_ranks(2, compiled, form, backend)
    assert torch.equal(ranks[0][0], ranks[1][0])
    torch.testing.assert_close(*ranks[0])


def step_under_autocast(rank):
    script = Script("optimizer", method="powersgd")
    loss_of(script.module, rank, 0).backward()
    with torch.autocast("cpu"):
        script.optimizer.step()
    return script.weights(), Script("optimizer", method="powersgd").train(rank, 1).weights()


def test_autocast_does_not_reach_into_a_method():
    assert all_equal(run_ranks(2, step_under_autocast)[0])


def uneven_inputs(rank):
    script = Script("hook")
    with script.module.join():
        script.train(rank, 5 + 10 * rank)
    return script.weights()


def test_ddps_join_lets_a_rank_run_out_of_data():
    assert all_equal(run_ranks(2, uneven_inputs))


def go_back_to_earlier_weights(rank):
    script = Script("optimizer").train(rank, 3)
    with script.exchange.global_weights():
        earlier, expected = copy.deepcopy(script.model.state_dict()), flat(script.model)
    latest = script.train(rank, 5, first=3).weights()
    assert not torch.equal(latest, expected)
    script.model.load_state_dict(earlier)
    return expected, script.weights(), script.weights()


def test_weights_that_all_ranks_load_in_mid_run_are_the_global_ones():
    assert all(map(all_equal, run_ranks(2, go_back_to_earlier_weights)))
