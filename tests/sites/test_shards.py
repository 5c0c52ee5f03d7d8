"""Sites whose workers each hold a part: by `fully_shard`, or by `share_state`."""

import functools
import threading
import time
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import gsbp_ray
from gsbp_ray import SetupError
from gsbp_ray.compression.gsbp import data_check
from gsbp_ray.compression.replica.sharding import whole_of
from harness.ranks import outcomes, run_ranks
from harness.sites import entries_in
from tests.sites.scripts import adamw, clamp, clamp_and_await_rounds, keep_lockstep, sgd
from tests.support.marks import needs_fsdp
from tests.support.scripts import CLASSES, INPUTS, all_equal, loss_of

pytestmark = needs_fsdp


UNTIL_THE_END = 10**6


def odd_model(seed=0):
    """No shard's edge falls on a block's, one shard is empty, and one tensor is frozen."""
    torch.manual_seed(seed)
    hidden = nn.Linear(INPUTS, 131), nn.ReLU(), nn.Linear(131, 77), nn.PReLU(), nn.LayerNorm(77)
    model = nn.Sequential(*hidden, nn.Linear(77, CLASSES))
    model[4].bias.requires_grad_(False)
    return model


def train(rank, code, how, steps=150, seed=0, step_s=0.003, hook=None, ends_run=False):
    model = odd_model(seed)
    if how in ("fsdp", "hsdp"):
        shape = (2, dist.get_world_size() // 2) if how == "hsdp" else (dist.get_world_size(),)
        names = ("replica", "shard")[-len(shape) :]
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=names)
        fully_shard(model[2], mesh=mesh)
        fully_shard(model, mesh=mesh)
    optimizer = gsbp_ray.CompressedOptimizer(
        adamw(model), model, ratio=20, join=code, share_state=how == "state"
    )
    run = SimpleNamespace(model=model, optimizer=optimizer, notes=[])
    for step in range(optimizer.run_steps + 1, steps + 1):
        if optimizer.finished:
            break
        time.sleep(step_s)
        optimizer.zero_grad()
        loss_of(model, 10 * optimizer.site + rank, step).backward()
        optimizer.step()
        if hook:
            hook(run, step)
    exchange = optimizer._hub
    exchange.ends_run = ends_run
    optimizer.finish()
    return SimpleNamespace(
        state={name: whole_of(tensor) for name, tensor in model.state_dict().items()},
        loss=float(loss_of(model, 999, 999, 1000).detach()),
        held=len(exchange.method.shared_state.tensors.weights),
        stats=optimizer.stats(),
        notes=run.notes,
    )


def at_sites(*sites):
    """Each is its number of ranks and its function. Returns each site's results by rank."""
    results = [None] * len(sites)

    def run(place, ranks, function):
        results[place] = outcomes(ranks, function)

    threads = [threading.Thread(target=run, args=(i, *site)) for i, site in enumerate(sites)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for result in (each for site in results for each in site):
        if isinstance(result, BaseException):
            raise result
    return results


def assert_one_model(hub, sites):
    hub.process.result()
    for name, tensor in hub.weights().items():
        assert all_equal([tensor, *(rank.state[name] for site in sites for rank in site)]), name
    assert hub.weights().keys() == sites[0][0].state.keys()


def site(hub, ranks, how, **keywords):
    return ranks, functools.partial(train, code=hub.code, how=how, **keywords)


def test_sites_of_other_shards_keep_one_shared_state_and_end_alike(start_hub, capfd):
    hub = start_hub(min=3)
    kinds = (3, "fsdp"), (1, "whole"), (2, "state")
    sites = at_sites(*(site(hub, *kind, seed=seed) for seed, kind in enumerate(kinds)))
    assert_one_model(hub, sites)
    assert "fetched anew" not in capfd.readouterr().err  # the checksums of rounds 1 and 101 held
    assert sites[0][0].loss < 0.25 * loss_of(odd_model(), 999, 999, 1000)
    whole = sites[1][0].held
    for ranks in sites[0], sites[2]:
        assert sum(rank.held - 64 for rank in ranks) == whole
        assert max(rank.held for rank in ranks) < 0.7 * whole


def distance_to_shared(run, step):
    if step == 60:
        run.notes.append(run.optimizer.residual_norm())


def lone_site(rank, code, how):
    """The ranks of both kinds of site average the same gradients."""
    data_check.LEAST_CORRELATION = 1
    keep_lockstep()
    return train(rank, code, how, steps=60, step_s=0, hook=distance_to_shared)


@pytest.mark.full
@pytest.mark.parametrize(("ranks", "how"), [(2, "state"), (2, "fsdp"), (4, "hsdp")])
def test_a_lone_site_takes_the_path_that_it_takes_without_shards(start_hub, ranks, how):
    runs = {}
    for name in "whole", how:
        hub = start_hub(name, min=1, grace_s=60)
        runs[name] = run_ranks(ranks, lone_site, hub.code, name)
    ours, plain = runs[how][0], runs["whole"][0]
    assert ours.loss == pytest.approx(plain.loss, rel=0.1)
    assert ours.stats.compression_ratio == pytest.approx(plain.stats.compression_ratio, rel=0.1)
    holders = runs[how][:2]
    unsent = torch.tensor([rank.notes[0] for rank in holders]).norm()
    assert unsent == pytest.approx(plain.notes[0], rel=0.2)


def zero_a_bias(run, step):
    if step == 40:
        with torch.no_grad():
            run.model[5].bias.fill_(3)
    if step == 70:
        with run.optimizer.global_weights():
            run.notes.append(whole_of(run.model[5].bias).detach().clone())
        run.notes.append(whole_of(run.model.state_dict()["5.bias"]))


@pytest.mark.full
@pytest.mark.parametrize("how", ["fsdp", "state"])
def test_an_edit_reaches_all_sites(hub, how):
    sites = at_sites(
        site(hub, 2, how, steps=90, hook=zero_a_bias, ends_run=True),
        site(hub, 1, "whole", steps=UNTIL_THE_END, step_s=0.02),
    )
    assert_one_model(hub, sites)
    assert [entry["kind"] for entry in hub.entries()].count("edit") == 1
    for bias in *sites[0][0].notes, sites[1][0].state["5.bias"]:
        assert (bias - 3).abs().max() < 1  # from about 0


@pytest.mark.full
@pytest.mark.parametrize("how", ["fsdp", "state"])
def test_rounds_after_the_leaders_last_clamp_leave_the_model_within_it(hub, how):
    hook = functools.partial(clamp_and_await_rounds, hub.folder, 40, 4)
    sites = at_sites(
        site(hub, 2, how, steps=40, hook=hook),
        site(hub, 1, "whole", steps=UNTIL_THE_END, step_s=0.3, hook=clamp),
    )
    assert_one_model(hub, sites)
    assert hub.weights()["0.weight"].abs().max() <= 0.1


def late(rank, code, folder):
    while len(entries_in(folder)) < 30:
        time.sleep(0.05)

    def slowly(run, _):
        run.notes.append(run.optimizer._hub.progress.step)
        if len(run.notes) == 30:
            run.optimizer._hub.ends_run = True
            run.optimizer.finish()

    return train(rank, code, "fsdp", steps=UNTIL_THE_END, seed=7, step_s=0.05, hook=slowly)


@pytest.mark.full
def test_a_late_and_slow_sharded_site_takes_part(start_hub):
    hub = start_hub(min=1)
    slow = 2, functools.partial(late, code=hub.code, folder=hub.folder.path)
    sites = at_sites(site(hub, 1, "whole", steps=UNTIL_THE_END, step_s=0.01), slow)
    assert_one_model(hub, sites)
    first, *_, last = sites[1][0].notes
    assert last - first > 45, "it was slow"
    assert sum(1 in entry["sites"] for entry in hub.entries()) > 12


def own_classes(rank, code, how):
    def loss(model, data, step, size=32):
        inputs = torch.randn(
            200, INPUTS, generator=torch.Generator().manual_seed(1000 * data + step)
        )
        labels = inputs[:, :CLASSES].argmax(1)
        own = (labels % 2 == data // 10) | (data == 999)
        return nn.functional.cross_entropy(model(inputs[own]), labels[own])

    globals()["loss_of"] = loss
    until = (
        {"steps": 100, "ends_run": True}
        if how == "fsdp"
        else {"steps": UNTIL_THE_END, "step_s": 0.01}
    )
    return train(
        rank, code, how, hook=lambda run, _: run.notes.append(run.optimizer._hub.progress), **until
    )


@pytest.mark.full
def test_different_data_are_found_and_corrected_across_shards(hub):
    calls = (functools.partial(own_classes, code=hub.code, how=how) for how in ("fsdp", "whole"))
    sites = at_sites(*zip((2, 1), calls, strict=True))
    assert_one_model(hub, sites)
    assert sites[0][0].notes[-1].survey[2]
    assert sites[0][0].loss < 0.6


def test_sgds_shared_momentum_is_refused_where_shards_cut_blocks(hub):
    def refusal(results):
        return {type(result) for result in results}, str(results[0])

    kinds, text = refusal(outcomes(2, with_sgd, hub.code))
    assert kinds == {SetupError}
    assert "shared_momentum=False" in text


def with_sgd(rank, code):
    fully_shard(model := odd_model(), mesh=init_device_mesh("cpu", (2,)))
    gsbp_ray.CompressedOptimizer(sgd(model), model, join=code)


def from_a_file(rank, code, path):
    model = odd_model().bfloat16()
    model.load_state_dict(safetensors.torch.load_file(path))
    model[0].bias.data += 1  # so the hub lacks this one
    optimizer = gsbp_ray.CompressedOptimizer(adamw(model), model, join=code)
    start_bytes = optimizer.stats().other_bytes
    optimizer.finish()
    return start_bytes, model.state_dict()


def test_a_hub_that_has_the_first_weights_is_not_sent_them(start_hub, tmp_path):
    state, sent = odd_model().state_dict(), {}
    safetensors.torch.save_file(state, path := tmp_path / "model.safetensors")
    for name, weights in {"without": None, "with": path}.items():
        hub = start_hub(name, min=1, weights=weights)
        [(sent[name], ended)] = run_ranks(1, from_a_file, hub.code, path)
        hub.process.result()
        assert all(torch.equal(tensor.bfloat16(), ended[n]) for n, tensor in hub.weights().items())
    size = sum(tensor.numel() for tensor in state.values())
    assert sent["without"] - sent["with"] == pytest.approx(2 * size, rel=0.05)
    assert sent["with"] < 0.3 * size
