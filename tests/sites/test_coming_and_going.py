"""Sites and hubs that are slow, late, killed, frozen or cut off."""

import dataclasses
import functools
import signal
import sys
import time

import pytest
import safetensors
import torch
from torch import nn

import gsbp_ray
from gsbp_ray import ExchangeError, SetupError
from gsbp_ray.compression.gsbp import update_rule
from harness.service import wait_until
from tests.sites.scripts import final_results, train
from tests.support.relay import relayed
from tests.support.scripts import CLASSES, loss_of, mlp


@pytest.fixture
def stop(tmp_path):
    return tmp_path / "stop"


@pytest.fixture
def join(stop):
    """Starts a site that trains until the test says so, and returns it once it has its number."""

    def start(hub, **settings):
        known = len(hub.folder.read_incarnations())
        site = hub.site(train, until=stop, **{"step_s": 0.005} | settings)
        wait_until(lambda: len(hub.folder.read_incarnations()) > known)
        return site

    return start


def absences(hub):
    return [site.absences for site in hub.folder.read_status().sites]


def test_a_slow_site_takes_fewer_steps_and_holds_up_nobody(hub):
    sites = [hub.site(train, 100, step_s=step_s) for step_s in (0.01, 0.15)]
    fast, slow = final_results(hub, sites)
    assert fast.stats.steps == 100
    assert 3 < slow.stats.steps < 50
    # It takes part in a few rounds for each of its steps, whose number depends on the machine.
    rounds = sum(slow.site in entry["sites"] for entry in hub.entries())
    assert rounds > min(2 * slow.stats.steps, 50)
    assert absences(hub) == [0, 0]
    assert fast.loss < 0.3


def pause(run, step):
    if step == 20:
        with run.optimizer.global_weights():
            time.sleep(1.5)


def test_a_site_that_evaluates_is_not_waited_for(start_hub):
    hub = start_hub(grace_s=60)
    sites = [hub.site(train, 300, step_s=0.005, after_step=hook) for hook in (pause, None)]
    pausing, other = final_results(hub, sites)
    began, ended = pausing.step_ends[19:21]
    assert sum(began < end < ended for end in other.step_ends) > 20


def test_a_killed_site_costs_no_grace_period_and_gets_its_number_back(start_hub, join, stop):
    hub = start_hub(grace_s=600)
    staying, killed = join(hub), join(hub)
    hub.await_round_with([0, 1])
    killed.kill()
    hub.await_round_with([0])
    again = join(hub)
    assert hub.await_round_with([0, 1])["lives"] in ([0, 2], [2, 0])
    stop.touch()
    final_results(hub, [staying, again])
    assert absences(hub) == [0, 1]


def test_a_frozen_site_is_left_behind_and_returns_by_itself(start_hub, join, stop):
    hub = start_hub(grace_s=2)
    sites = join(hub), join(hub)
    for _ in range(3):  # beyond the first round's patience
        hub.await_round_with([0, 1])
    sites[1].signal(signal.SIGSTOP)
    for _ in range(10):
        hub.await_round_with([0])
    sites[1].signal(signal.SIGCONT)
    hub.await_round_with([0, 1])
    stop.touch()
    final_results(hub, sites)
    assert absences(hub) == [0, 1]


def train_by_another_rule(code, until, **changes):
    update_rule._ADAM_ON_FEW = dataclasses.replace(update_rule._ADAM_ON_FEW, **changes)
    return train(code, until=until, step_s=0.005)


def test_a_late_site_takes_the_gains_that_a_run_began_with(start_hub, join, stop):
    hub = start_hub(min=1)
    first = hub.site(train_by_another_rule, stop, outer_momentum=0.5, direct_gain=1.5)
    hub.await_round_with([0])
    late = join(hub)
    hub.await_round_with([0, 1])
    stop.touch()
    final_results(hub, [first, late])


def test_a_late_site_refuses_a_rule_that_needs_other_tensors(start_hub, stop):
    hub = start_hub(min=1)
    first = hub.site(train_by_another_rule, stop, outer_momentum=0.0)
    hub.await_round_with([0])
    with pytest.raises(SetupError, match="an update rule that this site would not choose"):
        hub.site(train).result()
    stop.touch()
    final_results(hub, [first])


def test_a_killed_hub_continues_from_its_folder_with_the_same_code(hub, join, stop):
    code, sites = hub.code, [join(hub, every=2, delay=3) for _ in range(2)]
    for _ in range(3):
        for _ in range(5):
            hub.await_round_with([0, 1])
        hub.process.kill()
        hub.start()
    wait_until(lambda: hub.await_round_with([0, 1])["step"] > 150)
    stop.touch()
    results = final_results(hub, sites)
    assert hub.code == code
    assert len(hub.folder.read_incarnations()) == 2
    numbers = [entry["number"] for entry in hub.entries()]
    assert numbers == sorted(set(numbers))
    assert results[0].loss < 0.5


def test_a_hub_with_damaged_files_keeps_what_is_whole_and_says_so(hub, join, stop):
    sites = join(hub), join(hub)
    wait_until(lambda: len(hub.entries()) > 40)
    hub.process.kill()
    reached, home = hub.entries()[-1], hub.folder.path
    damaged = {f"entries/{4:012d}": b"[[", "lives.json": b"[{", "untrained.safetensors": b"?"}
    for name, content in damaged.items():
        (home / name).write_bytes(content)
    (home / f"entries/{30:012d}").unlink()
    hub.start()
    assert hub.await_round_with([0, 1])["number"] > reached["number"]
    stop.touch()
    assert sorted(result.site for result in final_results(hub, sites)) == [0, 1]
    kept = {name: next(home.glob(f"damaged/*/{name}")).read_bytes() for name in damaged}
    assert kept == damaged


def test_an_ended_run_stays_ended_and_gives_latecomers_its_weights(start_hub):
    hub = start_hub(min=1)
    [earlier] = final_results(hub, [hub.site(train, 30)])
    hub.start()
    later = hub.site(train).result()
    assert later.stats.steps == 0
    assert all(torch.equal(tensor, later.state[name]) for name, tensor in earlier.state.items())
    hub.process.signal(signal.SIGTERM)
    hub.process.result()


def live_for(code, steps, of):
    """Returns the step at which it has joined."""
    model = tied_and_frozen()
    trained = [p for p in model.parameters() if p.requires_grad]
    optimizer = gsbp_ray.CompressedOptimizer(torch.optim.AdamW(trained), model, ratio=10, join=code)
    for step in range(optimizer.run_steps, of):
        if step == optimizer.run_steps + steps:
            sys.exit(optimizer.run_steps)
        optimizer.zero_grad()
        loss_of(model, 0, step).backward()
        optimizer.step()
    optimizer.finish()
    sys.exit(optimizer.run_steps)


def tied_and_frozen():
    torch.manual_seed(0)
    model = nn.Sequential(
        *mlp(), nn.BatchNorm1d(CLASSES), *(nn.Linear(CLASSES, CLASSES) for _ in "ab")
    )
    model[0].requires_grad_(False)
    model[-1].weight = model[-2].weight
    return model


def test_a_run_outlives_its_sites_ends_on_schedule_and_can_be_continued(start_hub):
    def first_step_of_next_site(of):
        with pytest.raises(SystemExit) as ending:
            hub.site(live_for, 10, of).result()
        return ending.value.code

    hub = start_hub(min=1)
    assert first_step_of_next_site(of=100) == 0
    wait_until(lambda: [site.state for site in hub.folder.read_status().sites] == ["absent"])
    with safetensors.safe_open(hub.folder.path / "model.safetensors", "pt") as file:
        assert file.metadata()["step"] == "10"
    tied_and_frozen().load_state_dict(hub.weights())
    assert [first_step_of_next_site(of=100) for _ in range(9)] == list(range(10, 100, 10))
    hub.process.result()
    tied_and_frozen().load_state_dict(hub.weights())
    hub.start(reopens=True)
    assert first_step_of_next_site(of=105) == 100
    hub.process.result()
    assert hub.folder.read_status().step == 105


@pytest.mark.full
def test_a_late_site_on_too_slow_a_link_is_told_the_rate_that_it_needs(start_hub, join, stop):
    hub, settings = start_hub(min=1), {"make_model": functools.partial(mlp, width=128), "ratio": 4}
    first = join(hub, **settings)
    hub.await_round_with([0])  # before its rounds, a run has nothing to catch up with
    with relayed(hub.code) as tunnel:
        hub.code, tunnel.bytes_per_s = tunnel.address, 50_000
        with pytest.raises(
            ExchangeError, match=r"link brings 0\.[345]\d* Mbit/s, and it needs more"
        ):
            join(hub, **settings).result()
    wait_until(lambda: "it needs more" in (hub.folder.read_status().sites[1].reason or ""))
    stop.touch()
    final_results(hub, [first])


def falling_rate(run, step):
    run.inner.param_groups[0]["lr"] = 3e-3 / step
    if step == 1:
        run.inner.register_step_pre_hook(
            lambda inner, *_: run.notes.append(inner.param_groups[0]["lr"])
        )
        run.model.load_state_dict(
            {name: torch.zeros_like(t) for name, t in run.model.state_dict().items()}
            if run.optimizer.site
            else run.model.state_dict()
        )


def test_a_late_site_takes_the_runs_weights_and_rate(start_hub, join, stop):
    hub = start_hub(min=1)
    settings = {"before_step": falling_rate, "shared_momentum": False}
    first = join(hub, **settings)
    wait_until(lambda: len(hub.entries()) > 50)
    late = join(hub, **settings)
    hub.await_round_with([0, 1])
    stop.touch()
    first, late = final_results(hub, [first, late])
    assert set(late.notes) <= set(first.notes[49:])
    assert "edit" not in [entry["kind"] for entry in hub.entries()]


def note_global_weights(run, step):
    shared = run.optimizer._synchronizer.method.shared[0]
    if step == 10 and run.optimizer.site:
        shared[0] += 0.001
    run.notes.append(shared.numpy().tobytes())


def test_a_site_whose_global_weights_differ_is_healed(hub):
    sites = [hub.site(train, 250, step_s=0.002, after_step=note_global_weights) for _ in range(2)]
    healthy, damaged = sorted(final_results(hub, sites), key=lambda result: result.site)
    assert set(healthy.notes).isdisjoint(damaged.notes[10:15])
    assert not set(healthy.notes).isdisjoint(damaged.notes[-20:])


def test_a_removed_site_is_told_and_the_others_go_on(hub, join, stop):
    staying, removed = join(hub), join(hub)
    hub.await_round_with([0, 1])
    hub.folder.request_removal(1)
    with pytest.raises(SetupError, match="removed from the run"):
        removed.result()
    hub.await_round_with([0])
    stop.touch()
    final_results(hub, [staying])


def save_or_load(path, run, step):
    if step == 1 and path.exists():
        saved = torch.load(path)
        run.model.load_state_dict(saved["model"])
        run.optimizer.load_state_dict(saved["optimizer"])
    elif step == 101:
        torch.save({"model": run.model.state_dict(), "optimizer": run.optimizer.state_dict()}, path)


def test_a_sites_checkpoint_starts_a_new_hub_where_it_was(start_hub, tmp_path):
    hook = functools.partial(save_or_load, tmp_path / "checkpoint.pt")
    hub = start_hub(min=1)
    [earlier] = final_results(hub, [hub.site(train, 101, before_step=hook)])
    hub = start_hub("new", min=1)
    [later] = final_results(hub, [hub.site(train, 5, before_step=hook)])
    assert later.stats.steps == hub.entries()[-1]["step"] == 105
    assert later.stats.bytes_sent > earlier.stats.bytes_sent
    assert later.loss < 1.5 * earlier.loss
