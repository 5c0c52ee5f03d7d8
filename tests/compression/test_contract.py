"""What every method promises, through every entry point that it has."""

import copy
import math
import random

import numpy as np
import pytest
import torch

from gsbp_ray.spec.methods import METHODS
from harness.ranks import run_ranks
from tests.support.scripts import CLASSES, Script, all_equal, flat, mlp

WORKERS, SAVED_AT, RATIO = 3, 50, 10
OWN_METHOD = "examples.own_method:TakeTurns"
CASES = [
    (form, method)
    for method in [*METHODS, OWN_METHOD]
    for form in ("optimizer", "hook")
    if form == "optimizer" or method not in ("gsbp", "local-sgd", "diloco", "sparseloco")
]
# What a user gets: gsbp at 100x, under each of the rules that share momentum.
USUAL = {"usual sgd": {}, "usual adamw": {}, "usual rounds": {"every": 3, "delay": 1}}
CASES += [("optimizer", name) for name in USUAL]
# What those that cannot reach RATIO do reach, with three workers.
REACHED = {"dense": 1, "fp16": 2, "bf16": 2, "qsgd": 9.98}
RATES = {"signsgd": 0.001, OWN_METHOD: 0.04}


def steps_of(method):
    """The example's fixed turns are stable only at a low rate, which takes longer."""
    return 300 if method == OWN_METHOD else 120


def make_script(form, method, seed):
    model = mlp(seed)
    if method in USUAL:
        inner = torch.optim.AdamW(model.parameters(), 0.003) if "adamw" in method else None
        script = Script(form, model, ratio=None, inner=inner, **USUAL[method])
        assert script.method.rule.outer_momentum
        return script
    takes_momentum = (form, method) == ("hook", "dgc")
    momentum, options = (0, {"momentum": 0.5}) if takes_momentum else (0.5, {})
    inner = torch.optim.SGD(model.parameters(), RATES.get(method, 0.1), momentum)
    # Small buckets: DDP regroups them after its first step.
    return Script(form, model, method, RATIO, inner, {"bucket_cap_mb": 0.005}, **options)


def generator_states():
    return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()


def run_whole(rank, form, method, folder):
    mlp(seed=rank)
    generators = generator_states()
    script = make_script(form, method, seed=rank)
    start = flat(script.model)
    torch.save(script.train(rank, SAVED_AT).state(), folder / f"{rank}.pt")
    script.train(rank, steps_of(method) - SAVED_AT, first=SAVED_AT)
    return {
        "start": start,
        "local": flat(script.model),
        "global": script.weights(),
        "loss": script.test_loss(),
        "stats": script.exchange.stats(),
        "warnings": script.warnings,
        "generators_untouched": generator_states() == generators,
    }


def run_rest(rank, form, method, folder):
    script = make_script(form, method, seed=100 + rank)
    script.load(torch.load(folder / f"{rank}.pt", weights_only=True))
    script.train(rank, steps_of(method) - SAVED_AT, first=SAVED_AT)
    return flat(script.model), script.weights(), script.exchange.stats()


@pytest.fixture(scope="module", params=CASES, ids="-".join)
def case(request, tmp_path_factory):
    arguments = (*request.param, tmp_path_factory.mktemp("states"))
    return arguments, run_ranks(WORKERS, run_whole, *arguments)


def test_ranks_with_different_seeds_start_from_rank_zeros_weights(case):
    assert all_equal([flat(mlp(seed=0)), *(seen["start"] for seen in case[1])])


def test_ranks_end_with_the_same_weights(case):
    assert all_equal([seen["global"] for seen in case[1]])


def test_it_learns(case):
    assert case[1][0]["loss"] < 0.25 * math.log(CLASSES)


def test_it_reaches_the_ratio_or_says_what_it_reaches(case):
    (_, method, _), (seen, *_) = case
    ratio = seen["stats"].compression_ratio
    if method in REACHED:
        assert ratio == pytest.approx(REACHED[method], rel=0.001)
    else:
        assert ratio >= (100 if method in USUAL else RATIO)
    said = f"{method} cannot reach a ratio of 10 here; it reaches {REACHED.get(method)}"
    assert seen["warnings"] == ([said] if method in REACHED and method != "dense" else [])


def test_the_users_generators_are_untouched(case):
    assert all(seen["generators_untouched"] for seen in case[1])


def test_a_resumed_run_equals_the_uninterrupted_one_bit_for_bit(case):
    arguments, whole = case
    for seen, (local, shared, stats) in zip(
        whole, run_ranks(WORKERS, run_rest, *arguments), strict=True
    ):
        assert torch.equal(local, seen["local"])
        assert torch.equal(shared, seen["global"])
        assert (stats.steps, stats.bytes_sent) == (steps_of(arguments[1]), seen["stats"].bytes_sent)


def resume_far_below_the_peak_rate(rank):
    whole = Script("optimizer", ratio=100)
    for first, rate in (0, 0.1), (5, 0.0001):
        whole.inner.param_groups[0]["lr"] = rate
        whole.train(rank, 5, first)
    resumed = Script("optimizer", ratio=100).load(copy.deepcopy(whole.state()))
    return [flat(script.train(rank, 30, first=10).model) for script in (whole, resumed)]


def test_a_resumed_run_remembers_its_peak_rate():
    assert all(map(all_equal, run_ranks(2, resume_far_below_the_peak_rate)))
