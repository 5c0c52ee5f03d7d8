"""A ratio and a delay that follow the link."""

import copy
import json
import time

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gsbp_ray import RankMismatchError, SetupError
from gsbp_ray.collective.transport import Transport
from gsbp_ray.compression.auto_ratio import RATIOS, Load, Measurement, Setting, candidates, choose
from harness.ranks import outcomes, run_ranks
from tests.compression.test_script_mistakes import assert_all
from tests.support.scripts import Script, all_equal, flat, loss_of, mlp

DENSE_BYTES = 100e6
LOADS = {s: Load(int(DENSE_BYTES / s.ratio / 17), DENSE_BYTES / s.ratio) for s in candidates(None)}


def measured(mbit, latency_s=0.0001, compute_s=0.2, codec_s=1e-9):
    return Measurement(compute_s, codec_s, latency_s, 8e-6 / mbit)


@pytest.mark.parametrize(
    ("measurement", "expected"),
    [
        (measured(10_000), (30, 0)),
        (measured(4000), (50, 0)),
        (measured(1000), (30, 1)),
        (measured(50), (100, 1)),
        (measured(10_000, latency_s=0.05), (30, 1)),
        (measured(10_000, latency_s=0.15), (100, 2)),
        (measured(10_000, latency_s=0.25), (100, 3)),
        (measured(10_000, latency_s=1), (100, 4)),
        (measured(1), (1000, 1)),
        (measured(100_000, codec_s=2e-7), (200, 0)),
    ],
)
def test_what_it_chooses(measurement, expected):
    assert choose(measurement, LOADS)[0] == expected


@settings(derandomize=True, deadline=None, database=None)
@given(st.floats(1, 1e5), st.floats(1, 100), st.floats(0, 0.3), st.floats(0, 3e-7))
def test_a_faster_link_never_gets_a_setting_of_lower_quality(mbit, factor, latency_s, codec_s):
    slow, fast = (
        choose(measured(rate, latency_s, codec_s=codec_s), LOADS)[0]
        for rate in (mbit, factor * mbit)
    )
    if fast.ratio == slow.ratio == max(RATIOS) and fast.delay > slow.delay:
        # On the slower link the bytes outlast the latency, so a longer delay hides nothing.
        assert 8e-6 / mbit * LOADS[slow].bytes > latency_s / 2
    else:
        assert candidates(None).index(fast) <= candidates(None).index(slow)


def test_a_long_round_trip_does_not_buy_a_few_percent_with_a_far_higher_ratio():
    link = measured(100, latency_s=0.35)
    step_s = {ratio: link.step_seconds(LOADS[Setting(ratio, 4)], 4) for ratio in (200, 1000)}
    assert 1.03 < step_s[200] / step_s[1000] < 1.1
    assert choose(link, LOADS)[0] == (200, 4)


def test_noise_does_not_make_it_change_back_and_forth():
    assert choose(measured(4500), LOADS)[0] == (50, 0)
    assert choose(measured(4500), LOADS, in_use=Setting(30, 0))[0] == (30, 0)


def test_the_reason_gives_the_figures():
    assert choose(measured(50), LOADS)[1] == (
        "A step computes for 200.0 ms; payloads travel at 50 Mbit/s, with 0.1 ms a call. "
        "100x with a delay of 1 adds 0.0% to the step. Of the settings that would train a better "
        "model, the fastest is 70x with a delay of 1, which would add 29.4%."
    )


def on_a_changing_link(rank):
    """The link is slow until step 25, by far more than a busy machine could blur."""
    gather, link = Transport.start_all_gather, {"seconds_per_byte": 1e-3}

    def slow_gather(self, received, sent):
        time.sleep(link["seconds_per_byte"] * sent.nbytes * (sent.dtype == torch.uint8))
        return gather(self, received, sent)

    def slow_loss(*arguments):
        time.sleep(0.03)
        return loss_of(*arguments)

    script = Script("optimizer", ratio="auto")
    script.train(rank, 1)
    Transport.start_all_gather = slow_gather
    script.train(rank, 24, first=1, loss=slow_loss)
    link["seconds_per_byte"], early = 0, copy.deepcopy(script.state())
    script.train(rank, 30, first=25, loss=slow_loss)
    state, decisions = copy.deepcopy(script.state()), script.optimizer.decisions()
    script.train(rank, 5, first=55)

    resumed = Script("optimizer", ratio="auto").load(state).train(rank, 5, first=55)
    replayed = Script("optimizer", ratio="auto", decisions=json.loads(json.dumps(decisions)))
    replayed_late = Script("optimizer", ratio="auto", decisions=decisions).load(early)
    runs = script, resumed, replayed.train(rank, 60), replayed_late.train(rank, 35, first=25)
    assert resumed.optimizer.decisions() == decisions
    return decisions, [torch.cat([flat(run.model), run.weights()]) for run in runs]


@pytest.fixture(scope="module")
def ranks():
    return run_ranks(2, on_a_changing_link)


def test_it_follows_the_link_on_all_ranks_alike(ranks):
    first, slow, *_, fast = decisions = ranks[0][0]
    assert decisions == ranks[1][0]
    assert (first["step"], first["ratio"], first["delay"]) == (1, 100, 0)
    assert slow["step"] == 11
    assert slow["ratio"] >= 300
    assert slow["delay"] > 0
    assert fast["step"] > 50
    assert 70 <= fast["ratio"] < slow["ratio"], "SGD shares its momentum only from 70x on"
    assert "Mbit/s" in fast["reason"]


def test_a_resumed_run_and_a_replayed_one_equal_it_bit_for_bit(ranks):
    assert all(all_equal(runs) for _, runs in ranks)


CHANGES = [
    {"step": step, "ratio": ratio, "delay": delay}
    for step, ratio, delay in [(1, 100, 0), (4, 50, 1), (7, 200, 2), (10, 30, 0)]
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


def with_a_given_delay(rank):
    """The link is so slow that a larger model would get a far higher ratio."""
    gather = Transport.start_all_gather

    def slow_gather(self, received, sent):
        time.sleep(2e-3 * sent.nbytes * (sent.dtype == torch.uint8))
        return gather(self, received, sent)

    with pytest.raises(SetupError, match="cannot reach a ratio of 300"):
        Script("optimizer", mlp(width=24), ratio=300, delay=1)
    script = Script("optimizer", mlp(width=24), ratio="auto", delay=1).train(rank, 1)
    Transport.start_all_gather = slow_gather
    script.train(rank, 13, first=1).optimizer.drain()
    return script.optimizer.decisions()


def test_a_given_delay_stays_and_a_small_model_gets_a_ratio_that_it_can_reach():
    decisions = run_ranks(2, with_a_given_delay)[0]
    assert [(entry["step"], entry["delay"]) for entry in decisions] == [(1, 1), (12, 1)]
    assert 100 <= decisions[-1]["ratio"] < 300


REFUSALS = [
    ("optimizer", {"ratio": "fast"}, "ratio must be a number from 1 to 100000 or 'auto'"),
    ("optimizer", {"delay": 5}, "delay must be a whole number from 0 to 4"),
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
