"""What a cluster has, sites have: different data, unfreezing and several optimizers."""

import functools
import time

import pytest
import safetensors.torch
import torch
from torch import nn

import gsbp_ray
from gsbp_ray import SetupError
from harness.ranks import run_ranks
from harness.service import wait_until
from tests.sites.scripts import adamw, final_results, sgd, train
from tests.support.scripts import CLASSES, INPUTS, all_equal, batch, flat, loss_of, mlp

STEPS = 300


def loss_on_own_classes(sites, model, site, step):
    inputs, labels = batch(site, step, size=128)
    own = labels * sites // CLASSES == site % sites
    return nn.functional.cross_entropy(model(inputs[own][:20]), labels[own][:20])


def decay_rate(run, step):
    run.inner.param_groups[0]["lr"] = run.inner.defaults["lr"] * min(2 - 2 * step / STEPS, 1)


def drift_of(run):
    return run.optimizer._synchronizer.method.drift.state_dict()["drift"]


def note_drift(run, step):
    if step == 100:
        run.notes = [drift_of(run)]


def dense_loss(make_optimizer, sites):
    model = mlp()
    optimizer = make_optimizer(model)
    run = type("Run", (), {"inner": optimizer})
    for step in range(1, STEPS + 1):
        decay_rate(run, step)
        optimizer.zero_grad()
        losses = [loss_on_own_classes(sites, model, site, step) for site in range(sites)]
        torch.stack(losses).mean().backward()
        optimizer.step()
    return float(loss_of(model, 999, 999, 1000).detach())


@pytest.mark.parametrize(("sites", "make_optimizer", "gap"), [(2, sgd, 0.05), (4, adamw, 0.12)])
def test_sites_with_divided_classes_come_close_to_dense(start_hub, sites, make_optimizer, gap):
    hub, loss = start_hub(min=sites), functools.partial(loss_on_own_classes, sites)
    settings = {"before_step": decay_rate, "after_step": note_drift, "step_s": 0.004, "ratio": 100}
    started = [
        hub.site(train, STEPS, make_optimizer=make_optimizer, loss=loss, **settings)
        for _ in range(sites)
    ]
    results = final_results(hub, started)
    assert all(result.notes[0].any() for result in results)
    assert results[0].loss < dense_loss(make_optimizer, sites) + gap


def test_sites_whose_data_are_drawn_alike_get_no_drift(hub):
    sites = [hub.site(train, 150, after_step=note_drift, step_s=0.003) for _ in range(2)]
    assert [result.notes for result in final_results(hub, sites)] == [[None], [None]]
    assert "survey" in [entry["kind"] for entry in hub.entries()]


def note_size_of_drift(folder, run, step):
    if (drift := drift_of(run)) is not None:
        run.notes.append(float(drift.float().norm()))
        (folder / f"corrects {run.optimizer.site}").touch()


def test_a_late_site_with_other_data_is_corrected_and_a_lone_one_is_not(start_hub, tmp_path):
    hub, stop, loss = start_hub(min=1), tmp_path / "stop", functools.partial(loss_on_own_classes, 2)
    hook = functools.partial(note_size_of_drift, tmp_path)
    settings = {"until": stop, "loss": loss, "after_step": hook, "step_s": 0.003}
    staying = hub.site(train, **settings)
    wait_until(lambda: len(hub.entries()) > 40)
    late = hub.site(train, **settings)
    wait_until((tmp_path / "corrects 1").exists)
    for _ in range(20):
        hub.await_round_with([0, 1])
    late.kill()
    for _ in range(5):
        hub.await_round_with([0])
    stop.touch()
    [result] = final_results(hub, [staying])
    assert max(result.notes) > 0
    assert result.notes[-3:] == [0, 0, 0], "or it would go on as if the other site pulled back"


def with_frozen_layers():
    model = mlp()
    model[:3].requires_grad_(False)
    return model


def adamw_of_trained(model):
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 3e-3)


def thaw(at, run, step):
    if step == at:
        run.model[2].requires_grad_(True)
        run.optimizer.add_param_group({"params": run.model[2].parameters(), "lr": 2e-3})


def thaw_as_rank(rank, code, settings):
    return train(code, 100, data=10 + rank, before_step=functools.partial(thaw, 40), **settings)


def train_head_alone(rank, settings):
    return train("", 100, data=10 + rank, **settings)


def test_the_first_site_to_unfreeze_a_layer_adds_it_for_all(start_hub):
    hub = start_hub(min=3)
    settings = {"make_model": with_frozen_layers, "make_optimizer": adamw_of_trained, "ratio": 4}
    # One is first, one has two workers and comes later, and one never comes to it.
    hooks = functools.partial(thaw, 20), None
    sites = [hub.site(train, 100, before_step=hook, step_s=0.01, **settings) for hook in hooks]
    results = run_ranks(2, thaw_as_rank, hub.code, settings) + [site.result() for site in sites]
    hub.process.result()
    assert [entry["kind"] for entry in hub.entries()].count("growth") == 1
    for name, start in mlp().state_dict().items():
        ends = [result.state[name] for result in results]
        assert all_equal([*ends, hub.weights()[name]])
        assert torch.equal(ends[0], start) == name.startswith("0.")
    head_alone = run_ranks(2, train_head_alone, settings)[0]
    assert results[0].loss < 0.75 * head_alone.loss


def add_a_scale(run, step):
    if step == 10:
        run.model.append(nn.LayerNorm(CLASSES))
        run.optimizer.add_param_group({"params": run.model[-1].parameters()})


def test_a_late_site_follows_tensors_that_its_script_has_yet_to_make(start_hub, tmp_path):
    hub, stop = start_hub(min=1), tmp_path / "stop"
    settings = {"until": stop, "step_s": 0.005, "before_step": add_a_scale}
    first = hub.site(train, **settings)
    wait_until(lambda: len(hub.entries()) > 30)
    hub.process.kill()
    hub.start()
    hub.await_round_with([0])
    late = hub.site(train, **settings)
    for _ in range(30):
        hub.await_round_with([0, 1])
    stop.touch()
    results = final_results(hub, [first, late])
    assert (results[1].state["5.weight"] > 1).all()


def train_two_optimizers(code, seed, wraps_both=True):
    """As a GAN's script, whose sites have not seeded their models alike."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(INPUTS, 96), nn.ReLU(), mlp(seed)[2:])
    first, second = adamw(model[0]), sgd(model[2])
    first = gsbp_ray.CompressedOptimizer(first, model, ratio=10, join=code)
    second = (
        gsbp_ray.CompressedOptimizer(second, model, ratio=70, join=code) if wraps_both else second
    )
    for step in range(150):
        model.zero_grad()
        loss_of(model, first.site, step).backward()
        first.step()
        second.step()
        time.sleep(0.003)
    first.finish()
    second.finish()
    assert first.site == second.site
    return flat(model), float(loss_of(model, 999, 999, 1000).detach()), second.stats()


def test_each_of_a_sites_optimizers_has_a_run_of_its_own(hub):
    sites = [hub.site(train_two_optimizers, seed) for seed in (1, 2)]
    weights, losses, stats = zip(*(site.result() for site in sites), strict=True)
    hub.process.result()
    assert all_equal(weights)
    assert losses[0] < 0.25
    assert stats[0].replicas == 2
    second = safetensors.torch.load_file(hub.folder.path / "optimizers/1/model.safetensors")
    assert torch.equal(second["2.4.bias"], weights[0][-CLASSES:])
    assert torch.equal(hub.weights()["0.weight"].flatten(), weights[0][: 96 * INPUTS])


def test_weights_that_no_optimizer_exchanges_must_be_the_same(start_hub):
    hub = start_hub(min=1)
    hub.site(train_two_optimizers, 1)
    hub.await_round_with([0])
    with pytest.raises(SetupError, match=r"different weights that no optimizer trains.* 2\."):
        hub.site(train_two_optimizers, 2, wraps_both=False).result()
