"""A node's workers average their gradients beside the backward pass."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from gsbp_ray import RankMismatchError, SetupError
from gsbp_ray.compression.sync import node_average
from harness.ranks import outcomes, run_ranks
from tests.support.scripts import INPUTS, Script, all_equal, flat, loss_of, mlp


def joined(model=None, workers=2, **options):
    node_average.BUCKET_BYTES = 1024  # so that a small model has several
    return Script("optimizer", model, ratio=5, workers_per_replica=workers, **options)


def train(script, rank, steps, first=0, loss=loss_of, after_backward=lambda: None):
    for step in range(first, first + steps):
        script.optimizer.zero_grad()
        with script.optimizer.overlap_backward():
            loss(script.model, rank, step).backward()
        after_backward()
        script.optimizer.step()
    return script


class Branching(nn.Module):
    """One layer is used by rank 0 alone, one by no rank, and one in two checkpointed parts."""

    def __init__(self):
        super().__init__()
        self.layers = mlp()
        self.rare, self.unused, self.twice = (nn.Linear(INPUTS, INPUTS) for _ in range(3))

    def forward(self, inputs):
        if torch.distributed.get_rank() == 0:
            inputs = self.rare(inputs)
        for _ in range(2):
            inputs = checkpoint(self.twice, inputs.requires_grad_(), use_reentrant=True)
        return self.layers(inputs)


def both_ways(rank, make_model, method):
    overlapped = train(joined(make_model(), method=method), rank, 6)
    plain = joined(make_model(), method=method).train(rank, 6)
    calls = overlapped.exchange.stats().bytes_sent, plain.exchange.stats().bytes_sent
    return flat(overlapped.model), flat(plain.model), calls


@pytest.mark.parametrize(
    ("make_model", "method"), [(mlp, "gsbp"), (Branching, "gsbp"), (Branching, "topk")]
)
def test_it_gives_the_weights_of_an_average_in_the_step(make_model, method):
    for overlapped, plain, (sent, sent_by_plain) in run_ranks(4, both_ways, make_model, method):
        assert torch.equal(overlapped, plain)
        assert sent == sent_by_plain


def watching_the_calls(rank):
    script = train(joined(), rank, 1)
    channel, seen = script.optimizer._synchronizer.links.intra_replica, []
    script.model[0].weight.register_hook(lambda _: seen.append(channel.bytes_sent))
    before = channel.bytes_sent
    train(script, rank, 1, after_backward=lambda: seen.append(channel.bytes_sent))
    return [(count - before) / flat(script.model).nbytes for count in (*seen, channel.bytes_sent)]


def test_buckets_leave_before_the_first_layer_has_its_gradient_and_only_once():
    at_first_layer, after_backward, after_step = run_ranks(2, watching_the_calls)[0]
    assert 0.7 < at_first_layer < 0.8
    assert 1 < after_backward < after_step < 1.01


def accumulated_and_clipped(rank, form):
    script = joined(method="dense") if form == "optimizer" else Script("ddp")
    for step in range(0, 8, 2):
        script.optimizer.zero_grad()
        with script.module.no_sync() if form == "ddp" else torch.enable_grad():
            loss_of(script.module, rank, step).backward()
        with script.optimizer.overlap_backward() if form == "optimizer" else torch.enable_grad():
            loss_of(script.module, rank, step + 1).backward()
        nn.utils.clip_grad_norm_(script.model.parameters(), 0.05)
        script.optimizer.step()
    return flat(script.model)


def test_accumulation_and_clipping_equal_those_of_ddp():
    ours, stock = (run_ranks(2, accumulated_and_clipped, form) for form in ("optimizer", "ddp"))
    assert all_equal(ours)
    torch.testing.assert_close(ours[0], stock[0])


def resumed_on_three_workers(rank):
    whole = train(joined(workers=3), rank, 3)
    resumed = joined(workers=3).load(copy.deepcopy(whole.state()))
    return [flat(train(script, rank, 3, first=3).model) for script in (whole, resumed)]


def test_a_resumed_run_rounds_as_the_whole_one_does():
    assert all(map(all_equal, run_ranks(3, resumed_on_three_workers)))


def with_a_mistake(rank, mistake):
    script = train(joined(), rank, 2)
    if mistake == "a later backward pass":
        train(script, rank, 1, after_backward=lambda: loss_of(script.model, rank, 9).backward())
    elif mistake == "two passes inside":
        with script.optimizer.overlap_backward():
            for step in range(2):
                loss_of(script.model, rank, step).backward()
    else:
        train(script, rank, rank).weights()


@pytest.mark.parametrize(
    ("mistake", "kind", "message"),
    [
        ("a later backward pass", RankMismatchError, "different gradients"),
        ("two passes inside", SetupError, "got another gradient"),
        ("one step more", RankMismatchError, "same number of steps"),
    ],
)
def test_a_mistake_is_an_error_on_every_rank(mistake, kind, message):
    for error in outcomes(2, with_a_mistake, mistake):
        assert isinstance(error, kind)
        assert message in str(error)
