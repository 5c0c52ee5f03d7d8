"""Sites that stay: what they learn, what they send, and how their scripts behave."""

import functools
import math
import os
import time
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import gsbp_ray
from gsbp_ray import ExchangeError, NonFiniteError, SetupError
from gsbp_ray.exchange.hub.client.participant import Participant
from harness.ranks import run_ranks
from tests.sites.scripts import (
    adamw,
    clamp,
    clamp_and_await_rounds,
    final_results,
    keep_lockstep,
    sgd,
    train,
)
from tests.support.scripts import CLASSES, INPUTS, all_equal, flat, loss_of, mlp


def decay_rate(run, step):
    """At a constant rate, SGD's last loss is mostly noise, and a hub's run depends on the clock."""
    run.inner.param_groups[0]["lr"] = run.inner.defaults["lr"] * min(2 - step / 75, 1)


def dense_loss(make_optimizer, sites, steps=150):
    model = mlp()
    optimizer = make_optimizer(model)
    for step in range(1, steps + 1):
        decay_rate(SimpleNamespace(inner=optimizer), step)
        optimizer.zero_grad()
        (sum(loss_of(model, site, step) for site in range(sites)) / sites).backward()
        optimizer.step()
    return float(loss_of(model, 999, 999, 1000).detach())


def train_in_lockstep(code, **settings):
    """On busy cores, one of two equal sites counts as slow, and SGD's loss then varies by 10%."""
    keep_lockstep()
    return train(code, **settings)


@pytest.mark.parametrize(
    ("sites", "script", "make_optimizer", "settings"),
    [
        (2, train, adamw, {"ratio": 20}),
        (2, train_in_lockstep, sgd, {"ratio": 100, "every": 3, "delay": 1}),
        (3, train, adamw, {"ratio": 50, "every": 2, "delay": 3}),
    ],
)
def test_sites_learn_and_keep_to_the_ratio_asked(
    start_hub, sites, script, make_optimizer, settings
):
    hub = start_hub(min=sites)
    started = [
        hub.site(
            script, make_optimizer=make_optimizer, step_s=0.003, before_step=decay_rate, **settings
        )
        for _ in range(sites)
    ]
    results = final_results(hub, started)

    assert sorted(result.site for result in results) == list(range(sites))
    assert results[0].loss < 1.5 * dense_loss(make_optimizer, sites)
    leader = max(results, key=lambda result: result.stats.steps).stats
    assert (leader.steps, leader.replicas) == (150, sites)
    assert 0.8 < leader.compression_ratio / settings["ratio"] < 1.3
    counted = sum(result.stats.bytes_sent + result.stats.other_bytes for result in results)
    assert counted == pytest.approx(hub.folder.read_status().bytes_received, abs=500 * sites)
    first, *_, last = hub.entries()
    assert sorted(first["sites"]) == sorted(last["sites"]) == list(range(sites))
    assert (last["kind"], last["step"]) == ("final", 150)


def test_auto_decides_alike_for_all_and_can_be_replayed(start_hub):
    hub = start_hub()
    first, second = final_results(
        hub, [hub.site(train, 60, ratio="auto", step_s=0.003) for _ in range(2)]
    )
    assert first.decisions == second.decisions
    assert "Mbit/s" in first.decisions[1]["reason"]

    given = [
        {"step": 1, "ratio": 20, "delay": 0},
        {"step": 21, "ratio": 50, "every": 4, "delay": 2},
    ]
    hub = start_hub("replay", min=1)
    final_results(hub, [hub.site(train, 40, ratio="auto", decisions=given)])
    assert hub.folder.read_status().rounds == pytest.approx(20 + 20 / 4, abs=2)


def convolutional(seed, dtype=torch.float32):
    torch.manual_seed(seed)
    layers = nn.Conv2d(2, 24, 3), nn.BatchNorm2d(24), nn.ReLU(), nn.Flatten()
    model = nn.Sequential(
        nn.Unflatten(1, (2, 4, INPUTS // 8)), *layers, nn.Linear(96, 96), nn.Linear(96, CLASSES)
    )
    return model.to(dtype, memory_format=torch.channels_last)


def test_other_first_weights_buffers_and_memory_orders_end_alike(hub):
    sites = [
        hub.site(train, 60, make_model=functools.partial(convolutional, seed)) for seed in (1, 2)
    ]
    first, _ = final_results(hub, sites)
    assert first.loss < 0.5
    assert first.state["2.running_mean"].any()


def test_half_precision_sites_end_alike(hub):
    make_model = functools.partial(convolutional, 0, torch.bfloat16)
    first, second = (
        s.result() for s in [hub.site(train, 60, make_model=make_model) for _ in range(2)]
    )
    assert first.loss < 0.5
    for name, tensor in hub.weights().items():
        assert all_equal([first.state[name], second.state[name], tensor.to(first.state[name])])


def as_rank(rank, code):
    return train(code, 60, data=10 + rank, after_step=note_weights)


def note_weights(run, step):
    run.notes.append(flat(run.model))


def test_a_site_of_two_workers_stays_one_replica(hub):
    alone = hub.site(train, 60)
    first, second = run_ranks(2, as_rank, hub.code)
    assert all(map(torch.equal, first.notes, second.notes))
    assert first.stats.bytes_sent == second.stats.bytes_sent > 0
    final_results(hub, [alone])
    assert all(torch.equal(tensor, second.state[name]) for name, tensor in hub.weights().items())


def step_on_after_the_end(code):
    model = convolutional(0)
    optimizer = gsbp_ray.CompressedOptimizer(adamw(model), model, ratio=20, join=code)
    states = []
    for step in range(10_000):
        time.sleep(0.1)
        optimizer.zero_grad()
        loss_of(model, optimizer.site, step).backward()
        optimizer.step()
        if optimizer.finished:
            states.append({name: tensor.clone() for name, tensor in model.state_dict().items()})
        if len(states) == 3:
            return states
    return None


def test_after_the_leader_has_ended_steps_change_nothing(hub):
    follower = hub.site(step_on_after_the_end)
    [leader] = final_results(
        hub, [hub.site(train, 50, make_model=functools.partial(convolutional, 0))]
    )
    for state in follower.result():
        assert all(torch.equal(state[name], tensor) for name, tensor in leader.state.items())


def look_at_global_weights(run, step):
    if step == 20:
        own = flat(run.model)
        saved = torch.cat([tensor.flatten() for tensor in run.model.state_dict().values()])
        with run.optimizer.global_weights():
            shown = flat(run.model)
        with run.optimizer.shared_weights():
            shared = flat(run.model)
        run.notes = [own, flat(run.model), saved, shown, shared]


def test_one_site_alone_can_evaluate_and_save_the_global_weights(hub):
    sites = [hub.site(train, 40, after_step=hook) for hook in (look_at_global_weights, None)]
    own, afterwards, saved, shown, shared = final_results(hub, sites)[0].notes
    assert torch.equal(own, afterwards)
    assert torch.equal(saved, shown)
    assert 0 < shown.dist(shared) < own.dist(shared)


@torch.no_grad()
def scale_and_prune(run, step):
    weight = run.model[2].weight
    if step == 1:
        weight.register_hook(lambda gradient: gradient * (torch.arange(96) % 2))
    if step == 20:
        weight.mul_(4)
        weight[:, ::2] = 0
        run.notes.append(float(weight.norm()))


def test_an_edit_that_every_script_makes_counts_once(hub):
    sites = [hub.site(train, 26, before_step=scale_and_prune, step_s=0.01) for _ in range(2)]
    first, second = final_results(hub, sites)
    assert [entry["kind"] for entry in hub.entries()].count("edit") == 1
    assert not first.state["2.weight"][:, ::2].any()
    edited_norm = min(first.notes + second.notes)
    assert float(first.state["2.weight"].norm()) == pytest.approx(edited_norm, rel=0.15)


def test_edits_in_every_step_travel_in_the_rounds(hub):
    sites = [hub.site(train, 100, before_step=clamp, after_step=clamp) for _ in range(2)]
    first, _ = final_results(hub, sites)
    assert [entry["kind"] for entry in hub.entries()].count("edit") <= 3
    assert first.state["0.weight"].abs().max() <= 0.1
    assert first.loss < 0.3


def test_rounds_after_the_leaders_last_clamp_leave_the_model_within_it(hub):
    hook = functools.partial(clamp_and_await_rounds, hub.folder, 60, 3)
    sites = hub.site(train, 60, after_step=hook), hub.site(train, after_step=clamp, step_s=0.2)
    first, _ = final_results(hub, sites)
    assert first.state["0.weight"].abs().max() <= 0.1


def test_a_site_that_has_finished_early_leaves_the_model_within_the_leaders_clamp(hub):
    hook = functools.partial(clamp_and_await_rounds, hub.folder, 5, 15)
    sites = hub.site(train, 5, after_step=hook), hub.site(train, after_step=clamp, step_s=0.003)
    first, _ = final_results(hub, sites)
    assert first.state["0.weight"].abs().max() <= 0.1
    assert first.loss < 0.3


def load_weights(run, step):
    if step == 1:
        run.model.load_state_dict(mlp(seed=7).state_dict())


def test_weights_that_are_loaded_before_the_first_step_start_the_run(hub):
    first, _ = final_results(hub, [hub.site(train, 2, before_step=load_weights) for _ in range(2)])
    assert torch.allclose(first.state["0.weight"], mlp(seed=7)[0].weight, atol=0.03)


@pytest.mark.parametrize(
    ("difference", "message"),
    [
        (
            {"make_model": functools.partial(mlp, width=80)},
            r"models: the run has 0.weight \[96, 32\].* has 0.weight \[80",
        ),
        ({"make_optimizer": sgd}, "optimizers: the run has AdamW, and this site has SGD"),
        ({"ratio": 30}, "settings: the run has ratio=20, and this site has ratio=30"),
    ],
)
def test_a_site_that_differs_is_refused_with_the_difference(
    start_hub, tmp_path, difference, message
):
    hub, stop = start_hub(min=1), tmp_path / "stop"
    first = hub.site(train, until=stop, step_s=0.005)
    hub.await_round_with([0])
    with pytest.raises(SetupError, match=message):
        hub.site(train, **difference).result()
    stop.touch()
    final_results(hub, [first])


def with_frozen_layer(seed):
    model = mlp(seed)
    model[0].requires_grad_(False)
    return model


def test_frozen_weights_must_be_the_same(start_hub, tmp_path):
    hub = start_hub(min=1)
    hub.site(
        train,
        until=tmp_path / "never",
        step_s=0.005,
        make_model=functools.partial(with_frozen_layer, 1),
    )
    hub.await_round_with([0])
    with pytest.raises(SetupError, match=r"different frozen weights: the run has 0\.weight"):
        hub.site(train, make_model=functools.partial(with_frozen_layer, 2)).result()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "topk"}, "cannot with topk"),
        ({"workers_per_replica": 1}, "leave out workers_per_replica"),
        ({"ratio": 1000}, "the most it can reach is 2"),
    ],
)
def test_settings_that_a_hub_cannot_serve_are_refused(hub, settings, message):
    with pytest.raises(SetupError, match=message):
        hub.site(train, **settings).result()


def test_sites_that_feed_the_same_batches_are_told_what_to_change(hub):
    for site in [
        hub.site(train, data=0, make_model=functools.partial(mlp, seed)) for seed in (1, 2)
    ]:
        with pytest.raises(SetupError, match=r"same batches as site \d.*site_loader"):
            site.result()


def spoil_gradients(factor, run, step):
    if step == 10:
        run.model[2].weight.register_hook(lambda gradient: gradient * factor)


@pytest.mark.parametrize(
    ("factor", "error", "message"),
    [(math.nan, NonFiniteError, "inf or NaN"), (1e6, ExchangeError, "times as large as the other")],
)
def test_a_site_that_diverges_is_left_out_and_told_why(hub, factor, error, message):
    spoiled = hub.site(
        train, make_optimizer=sgd, before_step=functools.partial(spoil_gradients, factor)
    )
    [healthy] = final_results(hub, [hub.site(train, make_optimizer=sgd)])
    with pytest.raises(error, match=message):
        spoiled.result()
    assert healthy.loss < 0.4
    assert sorted(site.state for site in hub.folder.read_status().sites) == ["left", "refused"]


def without_a_last_word(code):
    Participant._say_goodbye = Participant.leave = lambda _: None
    return train(code)


def test_no_site_is_shown_as_training_once_the_run_is_over(start_hub):
    hub = start_hub(min=1, grace_s=0.5)
    final_results(hub, [hub.site(without_a_last_word)])
    assert [site.state for site in hub.folder.read_status().sites] == ["left"]


def register_hook(rank):
    os.environ["GSBP_JOIN"] = "any"
    gsbp_ray.register_ddp_hook(nn.parallel.DistributedDataParallel(mlp()), "topk")


def test_a_hook_does_not_train_alone_in_silence():
    with pytest.raises(SetupError, match="a hook cannot join a hub"):
        run_ranks(1, register_hook)


def with_two_groups(model):
    first, *others = model.parameters()
    return torch.optim.SGD([{"params": others}, {"params": [first]}], 0.05)


def note_rates(run, step):
    if step == 1:
        run.inner.register_step_pre_hook(
            lambda inner, *_: run.notes.append(inner.param_groups[1]["lr"])
        )
    run.inner.param_groups[1]["lr"] = 0.05 * (run.optimizer.site != 0)
    time.sleep(0.02 * (run.optimizer.site != 0))


def test_a_site_that_is_behind_takes_the_leaders_rate_of_zero_too(start_hub):
    hub = start_hub()
    settings = {"make_optimizer": with_two_groups, "step_s": 0.003, "before_step": note_rates}
    results = final_results(hub, [hub.site(train, 200, **settings) for _ in range(2)])
    slow = max(results, key=lambda result: result.site)
    assert (slow.notes[0] > 0, slow.notes[-1]) == (True, 0)
