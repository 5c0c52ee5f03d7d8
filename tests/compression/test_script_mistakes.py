"""Ranks that disagree end in an error that says how: never in a hang, and never in silence."""

import copy

import pytest
import torch
import torch.distributed as dist

import gsbp_ray
from gsbp_ray import ExchangeError, NonFiniteError, RankMismatchError, SetupError
from harness.ranks import outcomes, run_ranks
from tests.compression.test_script_loops import PATHS
from tests.support.scripts import FORMS, Script, all_equal, flat, loss_of, mlp


def assert_all(errors, kind, *phrases):
    for error in errors:
        assert isinstance(error, kind), error
        assert all(phrase in str(error) for phrase in phrases), error


def differ_in(rank, form, **second):
    Script(form, **(second if rank else {})).train(rank, 2)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("second", "message"),
    [
        ({"ratio": 50}, "rank 0 has ratio=20, rank 1 has ratio=50"),
        ({"ratio": -1}, "rank 1 has ratio=-1"),
        ({"method": "randomk"}, "rank 1 has method='randomk'"),
        ({"seed": 1}, "rank 1 has seed=1"),
    ],
)
def test_different_settings(form, second, message):
    errors = outcomes(2, differ_in, form, **second)
    assert_all(errors, RankMismatchError, "different settings", message)


def test_different_options():
    errors = outcomes(2, differ_in, "optimizer", temperature=0)
    assert_all(errors, RankMismatchError, "rank 0 has temperature=0.3, rank 1 has temperature=0")


def test_different_models():
    errors = outcomes(2, differ_in, "optimizer", model=mlp(width=64))
    assert_all(errors, RankMismatchError, "different models", "rank 1 has 0.weight [64, 32]")


def different_rates(rank):
    model = mlp()
    Script("optimizer", model, "topk", 20, torch.optim.SGD(model.parameters(), lr=0.1 + rank))


def test_different_optimizers():
    assert_all(outcomes(2, different_rates), RankMismatchError, "rank 1 has lr=1.1")


def different_draws(rank, form, method):
    script = Script(form, method=method, ratio=50).train(rank, 4)
    if rank == 2 and method == "gsbp":
        script.method.state["age"][:] = script.method.state["age"].flip(0)
    elif rank == 2:
        script.method.steps += 1
    script.train(rank, 1)


def test_different_draws_of_blocks():
    errors = outcomes(3, different_draws, "optimizer", "gsbp")
    assert_all(errors, RankMismatchError, "at step 5, the draw of rank 2 differs")


@pytest.mark.parametrize("form", FORMS)
def test_different_draws(form):
    assert_all(outcomes(3, different_draws, form, "randomk"), RankMismatchError, "the draw of rank")


def run_out(rank, form, method, then, steps=3, **options):
    script = Script(
        form, method=method, ratio=20, timeout_s=3 if then == "barrier" else 200, **options
    )
    script.train(rank, steps if rank == 1 else 30)
    if then == "evaluate":
        script.weights()
    elif then == "barrier":
        dist.barrier()


PERIODIC = ["local-sgd", "diloco", "sparseloco"]
ALL_PATHS = [*PATHS, *(("optimizer", method) for method in PERIODIC)]


@pytest.mark.parametrize(("form", "method"), ALL_PATHS)
def test_a_rank_runs_out_of_data_and_evaluates(form, method):
    errors = outcomes(3, run_out, form, method, "evaluate")
    assert_all(errors, RankMismatchError, "stopped after 3 steps", "run out of data")


@pytest.mark.parametrize(("form", "method"), ALL_PATHS)
def test_a_rank_has_no_data_at_all(form, method):
    errors = outcomes(2, run_out, form, method, "evaluate", steps=0)
    assert_all(errors, RankMismatchError, "stopped after 0 steps")


@pytest.mark.parametrize(("form", "method"), [*ALL_PATHS, ("hook", "dense")])
def test_a_rank_runs_out_of_data_and_exits(form, method):
    assert_all(outcomes(2, run_out, form, method, "exit")[:1], ExchangeError, "runs out of data")


@pytest.mark.skipif(torch.__version__ < "2.7", reason="its gloo keeps to the group's timeout")
@pytest.mark.parametrize("form", FORMS)
def test_a_rank_runs_out_of_data_and_waits_at_a_barrier(form):
    errors = outcomes(2, run_out, form, None, "barrier")
    assert_all(errors[:1], ExchangeError, "within 3 s", "runs out of data")


def diverge(rank, form, method):
    unscaled = {"scaler": torch.amp.GradScaler("cpu", enabled=False)} if form == "hook" else {}
    script = Script(form, method=method, ratio=20, **unscaled).train(rank, 3)
    with pytest.raises(NonFiniteError) as caught:
        script.train(rank, 30, loss=lambda *a: loss_of(*a) * (torch.nan if rank == 1 else 1))
    assert all(tensor.isfinite().all() for tensor in script.method.state.values())
    return str(caught.value)


@pytest.mark.parametrize(("form", "method"), ALL_PATHS)
def test_nan_on_one_rank_ends_all_and_stays_out_of_their_state(form, method):
    messages = run_ranks(2, diverge, form, method)
    assert ("a rank" if method in PERIODIC else "rank 1") in messages[1]
    assert all("diverged" in message for message in messages)


def load_wrongly(rank, form, mistake):
    script = Script(form).train(rank, 3)
    early = copy.deepcopy(script.state())
    states = [None, None]
    dist.all_gather_object(states, script.train(rank, 3).state())
    fresh = Script(form, ratio=30 if mistake == "settings" else 20)
    if mistake == "step":
        fresh.load(early if rank else states[0])
    elif mistake == "format":
        (states[rank].get("hook") or states[rank]["optimizer"]["gsbp"])["format"] = 5
        fresh.load(states[rank])
    else:
        fresh.load(states[rank])
    fresh.train(rank, 1)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("mistake", "kind", "message"),
    [
        ("settings", SetupError, "saved with ratio=20, and is being loaded with ratio=30"),
        ("format", SetupError, "has format 5"),
        ("step", RankMismatchError, "rank 0 has step 6, rank 1 has step 3"),
    ],
)
def test_the_wrong_state(form, mistake, kind, message):
    assert_all(outcomes(2, load_wrongly, form, mistake), kind, message)


def load_two_runs(rank):
    states = [Script("optimizer", mlp(seed)).train(rank, 3).state() for seed in range(2)]
    Script("optimizer").load(states[rank]).train(rank, 1)


def test_the_states_of_two_runs_do_not_mix():
    assert_all(outcomes(2, load_two_runs), RankMismatchError, "different weights in 0.weight")


def save_inside(rank):
    script = Script("optimizer").train(rank, 5)
    with script.exchange.global_weights():
        state = copy.deepcopy(script.state())
    return flat(Script("optimizer").load(state).train(rank, 3).model), flat(
        script.train(rank, 3).model
    )


def test_a_state_saved_inside_global_weights_holds_the_local_ones():
    assert all(map(all_equal, run_ranks(2, save_inside)))


def load_weights_late(rank, everywhere):
    script = Script("optimizer")
    if everywhere or rank == 0:
        script.model.load_state_dict(mlp(seed=7).state_dict())
    return script.train(rank, 3).weights(), Script("optimizer", mlp(seed=7)).train(
        rank, 3
    ).weights()


def test_pretrained_weights_may_be_loaded_after_set_up_if_all_ranks_do():
    assert all_equal(run_ranks(2, load_weights_late, True)[0])
    assert_all(outcomes(2, load_weights_late, False), RankMismatchError, "different weights")


def set_up(rank, form, **settings):
    Script(form, **settings)


@pytest.mark.parametrize(
    ("form", "settings", "message"),
    [
        ("optimizer", {"method": "zip"}, "unknown method 'zip': use one of gsbp"),
        ("optimizer", {"method": "no.such:Thing"}, "cannot import the method no.such:Thing"),
        ("optimizer", {"method": "json:JSONDecoder"}, "not a subclass"),
        ("optimizer", {"ratio": float("nan")}, "ratio must be a number from 1"),
        ("optimizer", {"temprature": 1}, "no option 'temprature': it takes temperature"),
        ("optimizer", {"prior": "no"}, "prior must be True or False"),
        ("optimizer", {"workers_per_replica": 3}, "does not divide the 2 workers"),
        ("hook", {"method": "local-sgd"}, "a DDP hook cannot see"),
        ("hook", {"method": "gsbp"}, "write optimizer = gsbp_ray.CompressedOptimizer(optimizer, m"),
        ("hook", {"method": "dgc"}, "Pass the option momentum"),
    ],
)
def test_bad_settings(form, settings, message):
    assert_all(outcomes(2, set_up, form, **settings), SetupError, message)


def test_no_process_group():
    with pytest.raises(SetupError, match="init_process_group"):
        Script("optimizer")


def misuse_an_own_method(rank):
    own = "examples.own_method:TakeTurns"
    with pytest.raises(SetupError, match="the optimizer first"):
        gsbp_ray.CompressedOptimizer(mlp(), torch.optim.SGD(mlp().parameters()))
    with pytest.raises(SetupError, match=r"cannot take these options: .*'stride'"):
        Script("optimizer", method=own, stride=3)
    return Script("optimizer", method=own, ratio=100_000).train(rank, 2).warnings


def test_wrong_arguments_are_explained():
    assert "cannot reach a ratio of 100000" in run_ranks(2, misuse_an_own_method)[0][0]
