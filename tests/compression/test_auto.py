"""A ratio, a period and a delay that follow the link."""

import copy
import json
import time

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gsbp_ray import RankMismatchError, SetupError
from gsbp_ray.compression.gsbp.kernels import cpu
from gsbp_ray.compression.rounds import planner
from gsbp_ray.compression.rounds.auto import Load, Measurement, candidates, choose, steps_needed
from gsbp_ray.exchange.collective import reviews
from gsbp_ray.spec.decisions import RoundPlan
from gsbp_ray.spec.step_time import step_time
from gsbp_ray.transport.posted_link import PostedLink
from harness.ranks import outcomes, run_ranks
from tests.compression.test_script_mistakes import assert_all
from tests.support.scripts import Script, all_equal, flat, loss_of, mlp

DENSE_BYTES = 100e6
# A round has at most all blocks, which is 15x for one step.
LOADS = {
    plan: Load(size // 17, size)
    for plan in candidates(None, None)
    for size in [int(plan.every * DENSE_BYTES / plan.ratio)]
    if size * plan.in_flight <= DENSE_BYTES / 15
}


def measured(mbit, latency_s=0.0001, per_round_s=0, per_block_s=1e-9):
    return Measurement(0.2, 0, per_round_s, per_block_s, latency_s, 8e-6 / mbit, trips=1)


def overhead(measurement, plan):
    return measurement.step_seconds(plan, LOADS[plan]) / measurement.compute - 1


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ((10, 2, 6), 18),
        ((10, 2, 6, 3), 14),
        ((10, 2, 6, 3, 1), 10 + 2 / 3),
        ((10, 2, 6, 1, 1), 10),
        ((10, 1, 49, 1, 2), 25),  # two rounds wait out the latency together
        ((10, 30, 1, 1, 4), 30),  # but share the link
    ],
)
def test_the_model_of_a_step(times, expected):
    assert step_time(*times) == pytest.approx(expected)


def test_a_fast_link_gets_the_best_quality():
    assert choose(measured(100_000), LOADS)[0] == (30, 1, 0)


@pytest.mark.parametrize(
    "link", [measured(1000), measured(100), measured(100, 0.075), measured(20)]
)
def test_an_ordinary_link_is_hidden_with_a_short_delay(link):
    chosen, _ = choose(link, LOADS)
    assert chosen.delay <= 1
    assert overhead(link, chosen) < 0.05


def test_a_cost_for_each_round_lengthens_the_period_and_one_for_each_block_raises_the_ratio():
    by_round = choose(measured(100_000, per_round_s=0.03), LOADS)[0]
    by_block = choose(measured(100_000, per_block_s=5e-7), LOADS)[0]
    assert by_round.every > 2
    assert by_block.every == 1
    assert by_block.ratio > by_round.ratio


@settings(derandomize=True, deadline=None, database=None)
@given(st.floats(1, 1e5), st.floats(0, 0.3), st.floats(0, 0.05), st.floats(0, 3e-7))
def test_no_plan_is_both_faster_and_more_accurate_than_the_chosen_one(mbit, latency, fixed, block):
    link = measured(mbit, latency, fixed, block)
    chosen, _ = choose(link, LOADS)
    better = (plan for plan in LOADS if steps_needed(plan) < steps_needed(chosen))
    assert all(overhead(link, plan) > overhead(link, chosen) for plan in better)


def test_noise_does_not_make_it_change_back_and_forth():
    best = RoundPlan(30, 1, 0)
    links = (measured(mbit) for mbit in range(50_000, 1000, -100))
    link = next(link for link in links if choose(link, LOADS)[0] != best)
    assert choose(link, LOADS, in_use=best)[0] == best


def test_the_reason_gives_the_figures():
    loads = {plan: LOADS[plan] for plan in [RoundPlan(50, 1, 0), RoundPlan(100, 3, 1)]}
    assert choose(measured(200, 0.02), loads)[1] == (
        "A step computes for 200.0 ms; payloads travel at 200 Mbit/s, and take 20.0 ms to arrive. "
        "100x every 3 steps with a delay of 1 adds 0.0% to the step. Of the plans that would train "
        "a better model, the fastest is 50x with no delay, which would add 50.1%."
    )


def slow_the_link(link):
    """The wait for each round takes as long as `link` says at the time."""
    start = PostedLink.start

    def slow_start(self, sent, reduce, at_once):
        arrives_at = time.monotonic() + link["seconds_per_byte"] * sent.nbytes
        wait = start(self, sent, reduce, at_once)
        return lambda: time.sleep(max(arrives_at - time.monotonic(), 0)) or wait()

    PostedLink.start = slow_start


def slow_loss(*arguments):
    time.sleep(0.03)
    return loss_of(*arguments)


def on_a_changing_link(rank):
    """The link is slow until step 20, by far more than a busy machine could blur."""
    slow_the_link(link := {"seconds_per_byte": 3e-4})
    reviews.TIME_SHARE = 10  # or so slow a probe would put the next review off for long
    script = Script("optimizer", ratio="auto").train(rank, 20, loss=slow_loss)
    link["seconds_per_byte"], early = 0, copy.deepcopy(script.state())
    script.train(rank, 70, first=20, loss=slow_loss)
    state, decisions = copy.deepcopy(script.state()), script.optimizer.decisions()
    script.train(rank, 5, first=90)

    resumed = Script("optimizer", ratio="auto").load(state).train(rank, 5, first=90)
    replayed = Script("optimizer", ratio="auto", decisions=json.loads(json.dumps(decisions)))
    replayed_late = Script("optimizer", ratio="auto", decisions=decisions).load(early)
    runs = script, resumed, replayed.train(rank, 95), replayed_late.train(rank, 75, first=20)
    assert resumed.optimizer.decisions() == decisions
    return decisions, [torch.cat([flat(run.model), run.weights()]) for run in runs]


@pytest.fixture(scope="module")
def ranks():
    return run_ranks(2, on_a_changing_link)


def test_it_follows_the_link_on_all_ranks_alike(ranks):
    first, slow, *_, fast = decisions = ranks[0][0]
    assert decisions == ranks[1][0]
    assert (first["step"], first["ratio"], first["every"], first["delay"]) == (1, 100, 3, 0)
    assert slow["step"] == 11
    assert slow["ratio"] >= 300
    assert slow["delay"] > 0
    assert fast["step"] > 25
    assert 70 <= fast["ratio"] < slow["ratio"], "SGD shares its momentum only from 70x on"
    assert "Mbit/s" in fast["reason"]


def test_a_resumed_run_and_a_replayed_one_equal_it_bit_for_bit(ranks):
    assert all(all_equal(runs) for _, runs in ranks)


CHANGES = [
    {"step": 1, "ratio": 100, "delay": 0},
    {"step": 4, "ratio": 50, "every": 2, "delay": 1},
    {"step": 7, "ratio": 200, "every": 1, "delay": 2},
    {"step": 10, "ratio": 30, "every": 2, "delay": 0},
]


def stop_before_a_change(rank, steps):
    script = Script("optimizer", ratio="auto", decisions=CHANGES)
    script.train(rank, steps if rank else 20).weights()


@pytest.mark.parametrize("steps", [3, 6, 9])
def test_a_rank_that_stops_just_before_a_change_is_noticed(steps):
    errors = outcomes(2, stop_before_a_change, steps)
    assert_all(errors, RankMismatchError, f"rank 1 stopped after {steps} steps")


def resume_at_every_step(rank):
    def fresh():
        model = mlp()
        adamw = torch.optim.AdamW(model.parameters())
        return Script("optimizer", model, ratio="auto", inner=adamw, decisions=CHANGES)

    whole, hopping = fresh().train(rank, 12), fresh()
    for step in range(12):
        hopping = fresh().load(copy.deepcopy(hopping.train(rank, 1, first=step).state()))
    return whole.weights(), hopping.weights()


def test_a_run_resumes_exactly_around_every_change():
    assert all_equal(run_ranks(2, resume_at_every_step)[0])


def with_a_given_period_and_delay(rank):
    """The link is so slow that a larger model would get a far higher ratio."""
    with pytest.raises(SetupError, match="cannot reach a ratio of 300"):
        Script("optimizer", mlp(width=24), ratio=300, delay=1)
    slow_the_link({"seconds_per_byte": 2e-3})
    script = Script("optimizer", mlp(width=24), ratio="auto", every=2, delay=1).train(rank, 13)
    script.optimizer.drain()
    return script.optimizer.decisions()


def test_a_given_period_and_delay_stay_and_a_small_model_gets_a_ratio_that_it_can_reach():
    decisions = run_ranks(2, with_a_given_period_and_delay)[0]
    assert [(d["step"], d["every"], d["delay"]) for d in decisions] == [(1, 2, 1), (12, 2, 1)]
    assert 100 <= decisions[-1]["ratio"] < 300


def costs_with_slow_launches(rank):
    """As on a GPU, where starting a kernel can take far longer than running it."""

    def slowly(kernel):
        return lambda *arguments: time.sleep(0.02) or kernel(*arguments)

    for name in "encode", "land", "learn":
        setattr(cpu, name, slowly(getattr(cpu, name)))
    seen, choose = [], planner.choose
    planner.choose = lambda *arguments: seen.append(arguments) or choose(*arguments)
    Script("optimizer", ratio="auto").train(rank, 10)
    [(measurement, loads, in_use)] = seen
    return measurement.per_round, measurement.per_block * loads[in_use].blocks


def test_what_a_launch_costs_is_no_cost_for_each_block():
    per_round, for_blocks = run_ranks(2, costs_with_slow_launches)[0]
    assert per_round > max(0.04, 2 * for_blocks)


REFUSALS = [
    ("optimizer", {"ratio": "fast"}, "ratio must be a number from 1 to 100000 or 'auto'"),
    ("optimizer", {"delay": 9}, "delay must be a whole number from 0 to 8"),
    ("optimizer", {"every": 0}, "every must be a whole number from 1 to 1000"),
    ("optimizer", {"every": 2.5}, "every must be a whole number"),
    ("optimizer", {"method": "diloco", "every": 4}, "diloco cannot exchange every few steps"),
    ("optimizer", {"ratio": "auto", "decisions": CHANGES, "every": 2}, "but every is 2"),
    ("hook", {"every": 2}, "use gsbp_ray.CompressedOptimizer"),
    ("optimizer", {"delay": True}, "delay must be a whole number"),
    ("optimizer", {"method": "topk", "delay": 1}, "topk cannot delay its exchange"),
    ("optimizer", {"method": "topk", "ratio": "auto"}, "topk cannot choose its own ratio"),
    ("optimizer", {"decisions": CHANGES}, "only where the ratio is auto"),
    ("optimizer", {"ratio": "auto", "decisions": []}, "must start at 1"),
    ("optimizer", {"ratio": "auto", "decisions": CHANGES[::-1]}, "must start at 1, and rise"),
    ("optimizer", {"ratio": "auto", "decisions": [(1, 100, 0)]}, "a list of mappings"),
    ("optimizer", {"ratio": "auto", "decisions": CHANGES, "delay": 1}, "but delay is 1"),
    (
        "optimizer",
        {"ratio": "auto", "decisions": [*CHANGES, {"step": 99, "ratio": 9e4, "delay": 0}]},
        "cannot reach a ratio of 90000",
    ),
    ("hook", {"ratio": "auto"}, "use gsbp_ray.CompressedOptimizer"),
    ("hook", {"delay": 1}, "use gsbp_ray.CompressedOptimizer"),
]


def refuse_all(rank):
    for form, given_settings, message in REFUSALS:
        with pytest.raises(SetupError, match=message):
            Script(form, **given_settings)


def test_bad_settings_are_refused_at_set_up():
    run_ranks(2, refuse_all)
