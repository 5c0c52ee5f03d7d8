"""Scripts for DDP that call nothing of ours, with the hooks of `gsbp run` in their processes."""

import copy
import io
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, TensorDataset

import gsbp_ray
from gsbp_ray import SetupError
from harness.ranks import outcomes, run_ranks
from harness.sites import LiveHub
from tests.support.marks import needs_fsdp
from tests.support.scripts import all_equal, batch, flat, loss_of, mlp
from tests.takeover.hooked import take_over, totals


def held_out_loss(state):
    (model := mlp()).load_state_dict(state)
    return float(loss_of(model, 999, 999, 2000).detach())


def usual_script(rank, is_taken_over, steps=range(120), saved=None, wraps_first=True, **settings):
    """With a schedule, a loss scale, accumulation by DDP's flag, and a checkpoint on rank 0."""
    if is_taken_over:
        take_over(**settings)
    model = mlp(seed=rank)
    wrapper = DistributedDataParallel(model) if wraps_first else None
    optimizer = torch.optim.AdamW(model.parameters(), 0.003)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 120)
    scaler, parts = torch.amp.GradScaler("cpu"), (model, optimizer, schedule)
    for part, state in zip(parts, torch.load(io.BytesIO(saved)) if saved else (), strict=False):
        part.load_state_dict(state)
    wrapper = wrapper or DistributedDataParallel(model)
    for step in steps:
        for part in range(2):
            wrapper.require_backward_grad_sync = part == 1
            overflow = torch.inf if (rank, step) in ((0, 0), (1, 7)) else 1
            scaler.scale(loss_of(wrapper, rank, 2 * step + part) * overflow).backward()
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
        optimizer.zero_grad()
    assert type(optimizer) is torch.optim.AdamW
    torch.save([part.state_dict() for part in parts], file := io.BytesIO())
    dist.destroy_process_group()
    return held_out_loss(model.state_dict()), file.getvalue(), totals()


@pytest.fixture(scope="module")
def under_ddp():
    return run_ranks(2, usual_script, False)[0][0]


@pytest.mark.parametrize("settings", [{}, {"wraps_first": False, "every": 2, "delay": 1}], ids=str)
def test_a_script_is_compressed_and_ends_as_under_ddp(under_ddp, settings):
    loss, _, [stats] = run_ranks(2, usual_script, True, **settings)[0]
    assert loss < 1.1 * under_ddp
    assert (stats.steps, stats.replicas) == (120, 2)
    assert stats.compression_ratio > 100 > stats.overall_ratio > 50  # with the first weights


@pytest.mark.parametrize("begins_taken_over", [False, True])
def test_ddp_and_gsbp_run_resume_from_each_others_checkpoints(under_ddp, begins_taken_over):
    _, saved, _ = run_ranks(2, usual_script, begins_taken_over, range(60))[0]
    assert list(torch.load(io.BytesIO(saved))[1]) == ["state", "param_groups"]
    loss, *_ = run_ranks(2, usual_script, not begins_taken_over, range(60, 120), saved)[0]
    assert loss < 1.1 * under_ddp


def test_dense_leaves_ddp_as_it_is(under_ddp):
    loss, _, [stats] = run_ranks(2, usual_script, True, method="dense")[0]
    assert (loss, stats.compression_ratio) == (under_ddp, 1)


def descend(model, rank, steps, *optimizers):
    for step in range(steps):
        model.zero_grad()
        loss_of(model, rank, step).backward()
        for optimizer in optimizers:
            optimizer.step()


def with_two_optimizers_and_a_later_one(rank):
    take_over(ratio=10)
    wrapper = DistributedDataParallel(model := mlp())
    own = nn.Parameter(torch.zeros(1))  # outside the wrapper, so DDP leaves it to each rank
    model.register_forward_hook(lambda _, __, output: output + own * torch.arange(4) * (rank + 1))
    first = torch.optim.AdamW([*model[0].parameters(), own], 0.003)
    second = torch.optim.SGD(model[2:].parameters(), 0.05)
    descend(wrapper, rank, 30, first, second)
    counts = [len(totals())]
    later = torch.optim.Adam(model.parameters(), 0.001)
    descend(wrapper, rank, 30, later)
    return flat(model.eval()), own.detach(), held_out_loss(model.state_dict()), counts


def test_each_optimizer_gets_an_exchange():
    weights, own, losses, counts = zip(
        *run_ranks(2, with_two_optimizers_and_a_later_one), strict=True
    )
    assert all_equal(weights)
    assert not all_equal(own)
    assert (losses[0] < 0.45, counts[0]) == (True, [2])


def with_uneven_shards(rank):
    take_over()
    wrapper = DistributedDataParallel(model := mlp())
    optimizer = torch.optim.AdamW(model.parameters())
    with wrapper.join():
        descend(wrapper, rank, 10 + 5 * rank, optimizer)
    return flat(model.eval()), totals()


def test_a_rank_that_has_run_out_of_data_goes_on_under_join():
    weights, (stats, _) = zip(*run_ranks(2, with_uneven_shards, deadline_s=30), strict=True)
    assert all_equal(weights)
    assert stats[0].steps == 15


def that_compresses_itself(rank, form):
    take_over(ratio=30)
    wrapper = DistributedDataParallel(model := mlp())
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    if form == "hook":
        exchange = gsbp_ray.register_ddp_hook(wrapper, "topk", 30)
    else:
        exchange = optimizer = gsbp_ray.CompressedOptimizer(optimizer, model)
    descend(wrapper, rank, 10, optimizer)
    return exchange.stats(), totals()


@pytest.mark.parametrize("form", ["optimizer", "hook"])
def test_a_script_that_compresses_itself_is_left_to_that(form):
    stats, [only] = run_ranks(2, that_compresses_itself, form)[0]
    assert (stats, stats.steps) == (only, 10)
    assert 29 < stats.compression_ratio < 40


def by_hand(rank):
    wrapper = DistributedDataParallel(mlp())
    for step in range(6):
        loss_of(wrapper, rank, step).backward()
        for weight in wrapper.parameters():
            weight.data -= 0.01 * weight.grad


def with_fsdp_1(rank):
    from torch.distributed.fsdp import FullyShardedDataParallel

    FullyShardedDataParallel(mlp())


def in_double(rank):
    wrapper = DistributedDataParallel(mlp().double())
    descend(wrapper, rank, 1, torch.optim.SGD(wrapper.parameters()))


def run_taken_over(rank, script):
    take_over()
    script(rank)


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        (by_hand, "no torch.optim.Optimizer steps"),
        (with_fsdp_1, "fully_shard"),
        (in_double, "fp32"),
    ],
)
def test_what_cannot_be_taken_over_is_an_error(script, cause):
    for error in outcomes(2, run_taken_over, script):
        assert isinstance(error, SetupError)
        assert cause in str(error)


def sharded_script(rank, is_taken_over, shape, folder, steps):
    if is_taken_over:
        take_over(ratio=20)
    from torch.distributed import checkpoint
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    os.environ["LOCAL_WORLD_SIZE"] = "2"
    mesh = shape and init_device_mesh("cpu", shape, mesh_dim_names=("replicas", "shards"))
    model = mlp()
    for part in model[2], model:
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), 0.003)
    if os.listdir(folder):
        state = dict(zip("mo", get_state_dict(model, optimizer), strict=True))
        checkpoint.load(state, checkpoint_id=folder)
        set_state_dict(model, optimizer, model_state_dict=state["m"], optim_state_dict=state["o"])
    descend(model, rank, steps, optimizer)
    dist.barrier()
    checkpoint.save(
        dict(zip("mo", get_state_dict(model, optimizer), strict=True)), checkpoint_id=folder
    )
    return held_out_loss({k: v.full_tensor() for k, v in model.state_dict().items()}), totals()


@pytest.mark.full
@needs_fsdp
@pytest.mark.parametrize("shape", [None, (2, 2)], ids=["all ranks", "hsdp"])
def test_fully_shard_is_kept_inside_each_replica_and_its_checkpoints_go_both_ways(shape, tmp_path):
    ends = [run_ranks(4, sharded_script, taken, shape, tmp_path, 20)[0] for taken in (1, 0, 1)]
    [stats] = ends[0][1]
    assert (stats.replicas, round(stats.compression_ratio, -1)) == (2, 20)
    assert 0.8 > ends[0][0] > ends[1][0] > ends[2][0]


def for_one_gpu(code, draws_itself):
    os.environ["GSBP_JOIN"] = code
    take_over(ratio=20)
    model, (inputs, labels), seen = mlp(), batch(0, 0, 3200), []
    optimizer = torch.optim.AdamW(model.parameters(), 0.003)
    loader = DataLoader(TensorDataset(torch.arange(3200)), 32)
    for [rows] in loader:
        rows = torch.randint(3200, (32,)) if draws_itself else rows
        seen.append(rows)
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs[rows]), labels[rows]).backward()
        optimizer.step()
    validated = torch.cat([*DataLoader(range(5), 2)]).tolist()
    assert not dist.is_initialized()
    return torch.stack(seen), validated, held_out_loss(copy.deepcopy(model.state_dict()))


@pytest.mark.parametrize("draws_itself", [False, True])
def test_a_script_without_ddp_becomes_a_site_with_samples_of_its_own(tmp_path, draws_itself):
    with LiveHub(tmp_path) as hub:
        sites = [hub.site(for_one_gpu, draws_itself) for _ in range(2)]
        seen, validated, losses = zip(*(site.result() for site in sites), strict=True)
        assert any(len(entry["sites"]) == 2 for entry in hub.entries())
    assert seen[0].shape == seen[1].shape == (100, 32)
    assert not (seen[0][1:] == seen[1][1:]).all(1).any()
    assert validated == ([0, 1, 2, 3, 4],) * 2
    assert max(losses) < 0.3


def as_sharded_site(rank, code, folder):
    os.environ["GSBP_JOIN"] = code
    return sharded_script(rank, True, None, folder, 60)[0]


@needs_fsdp
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_sharded_script_becomes_a_site_of_any_number_of_ranks(tmp_path, ranks):
    (folder := tmp_path / "checkpoint").mkdir()
    with LiveHub(tmp_path / "hub", min=1) as hub:
        losses = run_ranks(ranks, as_sharded_site, hub.code, folder)
        assert hub.entries()
    assert max(losses) < 0.5
