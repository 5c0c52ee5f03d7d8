"""Just those tensors end the same on all ranks that would under DDP, and others never move."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import prune

import gsbp_ray
from harness.ranks import run_ranks
from tests.support.scripts import Script, all_equal, batch, flat, loss_of, mlp


class WithFrozen(nn.Sequential):
    def __init__(self):
        super().__init__(*mlp())
        self.frozen = nn.Parameter(torch.zeros(96, 96), requires_grad=False)


def derive_a_frozen_tensor(rank, every, plan):
    script, seen = Script("optimizer", WithFrozen(), ratio=100, **plan), []
    model = script.model
    for step in range(1, 101):
        script.train(rank, 1, step)
        if step % every == 0:
            model.frozen.data += model[2].weight.detach()
        if step in (55, 95):
            seen.append(model.frozen.clone())
    sent, own = script.optimizer.stats().other_bytes / model.frozen.nbytes, model.frozen.clone()
    with script.optimizer.global_weights():
        shown = model.frozen.clone()
    assert torch.equal(own, model.frozen)
    script.optimizer.finish()
    return torch.stack(seen), sent, shown, model.frozen.detach()


@pytest.mark.parametrize("plan", [{}, {"every": 3, "delay": 2}], ids=str)
def test_a_frozen_base_that_is_merged_into_is_soon_the_same_again(plan):
    seen, sent, _, ends = zip(*run_ranks(2, derive_a_frozen_tensor, 40, plan), strict=True)
    assert all_equal(seen)
    assert all_equal(ends)
    assert 2 < sent[0] < 3


def test_a_teacher_costs_nothing_until_the_ranks_meet():
    seen, sent, shown, ends = zip(*run_ranks(2, derive_a_frozen_tensor, 1, {}), strict=True)
    assert not all_equal(seen)
    assert sent[0] < 1
    assert all_equal(shown + ends)


def prune_by_magnitude(rank):
    script, masks = Script("optimizer", ratio=100), []
    for step in 0, 40:
        script.train(rank, 35, step)
        prune.l1_unstructured(script.model[2], "weight", 0.5)
        masks.append(script.train(rank, 5, step + 35).model[2].weight_mask.clone())
    return torch.stack(masks)


def test_ranks_that_prune_by_their_own_weights_get_one_mask():
    assert all_equal(run_ranks(3, prune_by_magnitude))


def train_an_ignored_head(rank, form, is_scaled):
    model = mlp()
    model[:4].requires_grad_(form == "optimizer")
    model[4] = nn.Linear(96, 4 + rank)
    model._ddp_params_and_buffers_to_ignore = ["4.weight", "4.bias"]
    # The body has no rate, so the head must train exactly as it would alone.
    groups = [{"params": model[:4].parameters(), "lr": 0}, {"params": model[4].parameters()}]
    optimizer = torch.optim.SGD(groups, 0.05, momentum=0.9)
    if form == "optimizer":
        optimizer = gsbp_ray.CompressedOptimizer(optimizer, DistributedDataParallel(model))
    scaler = torch.amp.GradScaler("cpu", enabled=is_scaled)
    for step in range(20):
        optimizer.zero_grad()
        scaler.scale(loss_of(model, rank, step)).backward()
        scaler.step(optimizer)
        scaler.update()
    if form == "optimizer":
        optimizer.finish()
    return flat(model[4])


@pytest.mark.parametrize("is_scaled", [False, True])
def test_a_head_that_ddp_ignores_trains_as_it_would_alone(is_scaled):
    ours, alone = (run_ranks(2, train_an_ignored_head, f, is_scaled) for f in ("optimizer", "none"))
    torch.testing.assert_close(ours, alone)


class Table(nn.Module):
    def __init__(self, width):
        super().__init__()
        torch.manual_seed(0)
        self.rows, self.head = nn.Embedding(301, width), nn.Linear(width, 301, bias=False)
        self.head.weight.register_hook(
            lambda gradient: gradient * (torch.arange(301) % 3 == 0)[:, None]
        )


def loss_of_some_rows(model, rank, step):
    rows = 3 * (batch(rank, step)[0][:, 0].abs() * 30).long().clamp(max=100)
    return nn.functional.cross_entropy(model.head(model.rows(rows)), rows)


def train_some_rows(rank, width, state=None):
    model = Table(width)
    before = copy.deepcopy(model.state_dict())
    script = Script("optimizer", model, inner=torch.optim.Adam(model.parameters(), 0.01))
    alone = script.train(rank, 40, loss=loss_of_some_rows).model.state_dict()
    moved = [(alone[name] != before[name]).any(1) for name in before]
    script.optimizer.finish()
    return moved + [(model.state_dict()[name] != before[name]).any(1) for name in before]


@pytest.mark.parametrize("width", [5, 100, 300])
def test_rows_that_no_gradient_reaches_never_move(width):
    for moved in run_ranks(3, train_some_rows, width)[1]:
        assert moved[::3].sum() > 50
        assert not moved[torch.arange(301) % 3 > 0].any()


def resume_with_blocks_across_rows(rank):
    def start():
        return Script("optimizer", Table(100), delay=1)

    with pytest.MonkeyPatch.context() as patch:  # as an earlier release cut them
        patch.setattr("gsbp_ray.compression.replica.parameters._TABLES", ())
        earlier = start().train(rank, 20, loss=loss_of_some_rows)
    state = copy.deepcopy(earlier.state())
    del state["optimizer"]["gsbp"]["notes"]["widths"]
    resumed = start().load(state)
    assert resumed.method.shared_state.blocks.count > earlier.method.shared_state.blocks.count
    assert torch.equal(flat(resumed.model), flat(earlier.model))
    ends = (each.train(rank, 20, 20, loss_of_some_rows).weights() for each in (earlier, resumed))
    return *ends, flat(Table(100))


def test_a_state_whose_blocks_spanned_rows_goes_on():
    earlier, resumed, start = run_ranks(2, resume_with_blocks_across_rows)[0]
    assert torch.dist(earlier, resumed) < 0.3 * torch.dist(earlier, start)
