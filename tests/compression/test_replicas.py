"""Workers of one node act as one replica."""

import os

import pytest
import torch
import torch.distributed as dist

from gsbp_ray.transport.membership import Membership
from harness.ranks import run_ranks
from tests.compression.test_script_loops import PATHS
from tests.support.scripts import Script, all_equal, flat, loss_of, mlp


@pytest.mark.parametrize(
    ("nodes", "setting", "replicas"),
    [
        ("aaaa", None, [[0], [1], [2], [3]]),
        ("abcd", None, [[0], [1], [2], [3]]),
        ("abab", None, [[0, 2], [1, 3]]),
        ("aaab", None, [[0, 1, 2], [3]]),
        ("aabb", 1, [[0], [1], [2], [3]]),
        ("aaaa", 2, [[0, 1], [2, 3]]),
    ],
)
def test_grouping(nodes, setting, replicas):
    assert Membership.of(0, nodes, setting).groups == replicas


def on_nodes(rank, form, method, nodes):
    os.environ["GROUP_RANK"] = nodes[rank]  # as torchrun sets it
    script = Script(form, method=method, ratio=5).train(rank, 6)
    return flat(script.model), script.weights(), script.exchange.stats()


def with_both_batches(rank, form, method):
    def loss(model, rank, step):
        return (loss_of(model, 2 * rank, step) + loss_of(model, 2 * rank + 1, step)) / 2

    script = Script(form, method=method, ratio=5).train(rank, 6, loss=loss)
    return script.weights(), script.exchange.stats()


@pytest.mark.parametrize(("form", "method"), [*PATHS, ("optimizer", "local-sgd")])
def test_two_nodes_of_two_equal_two_workers_with_both_batches(form, method):
    local, shared, stats = zip(*run_ranks(4, on_nodes, form, method, "0011"), strict=True)
    expected, expected_stats = run_ranks(2, with_both_batches, form, method)[0]
    assert all_equal(local[:2])
    assert all_equal(local[2:])
    assert all_equal(shared)
    torch.testing.assert_close(shared[0], expected)
    assert {(s.replicas, s.bytes_sent, s.dense_bytes) for s in stats} == {
        (2, expected_stats.bytes_sent, expected_stats.dense_bytes)
    }


def stock(rank):
    return Script("ddp").train(rank, 6).weights()


def test_nodes_of_different_sizes_weigh_every_worker_alike():
    ours = run_ranks(3, on_nodes, "optimizer", "dense", "001")[0][1]
    torch.testing.assert_close(ours, run_ranks(3, stock)[0])


def in_a_subgroup(rank, form):
    group = [dist.new_group([0, 2]), dist.new_group([1, 3])][rank % 2]
    where = {"group": group} if form == "optimizer" else {"ddp": {"process_group": group}}
    return Script(form, mlp(seed=rank), **where).train(rank, 5).weights()


@pytest.mark.parametrize("form", ["optimizer", "hook"])
def test_a_group_other_than_the_default(form):
    weights = run_ranks(4, in_a_subgroup, form)
    assert all_equal(weights[::2])
    assert all_equal(weights[1::2])
    assert not all_equal(weights)
