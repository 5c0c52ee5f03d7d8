"""What makes `diloco` and `sparseloco` the methods in their papers."""

import copy

import pytest
import torch
import torch.distributed as dist

from gsbp_ray import RankMismatchError, SetupError
from harness.ranks import outcomes, run_ranks
from tests.support.scripts import Script, all_equal, flat, mlp

SIZE = len(flat(mlp()))


def diloco_by_hand(rank, steps, turn, fragments=1, overlap=0, keep_local=0.0):
    """With torch's own SGD as the outer optimizer."""
    script = Script("none")
    shared = flat(script.model).tensor_split(fragments)
    outer = torch.optim.SGD(shared, lr=0.7, momentum=0.9, nesterov=True)
    for step in range(1, steps + 1):
        local = flat(script.train(rank, 1, step - 1).model)
        parts, index = local.tensor_split(fragments), (step // turn - 1) % fragments
        if step % turn == 0:
            shared[index].grad = (shared[index] - parts[index]) / dist.get_world_size()
            dist.all_reduce(shared[index].grad)
        if step >= turn and step % turn == overlap:
            outer.step()
            outer.zero_grad()
            parts[index].lerp_(shared[index], 1 - keep_local)
            torch.nn.utils.vector_to_parameters(local, script.model.parameters())
    return flat(script.model)


def diloco_both_ways(rank, options):
    script = Script("optimizer", method="diloco", ratio=7.9, **options).train(rank, 25)
    turn = 8 // options.get("fragments", 1)
    return flat(script.model), diloco_by_hand(rank, 25, turn, **options), script.exchange.stats()


@pytest.mark.parametrize(
    "options",
    [{}, {"fragments": 4}, {"fragments": 2, "overlap": 2, "keep_local": 0.5}, {"overlap": 7}],
    ids=str,
)
def test_diloco_takes_an_outer_nesterov_step_on_the_mean_change(options):
    for ours, by_hand, stats in run_ranks(2, diloco_both_ways, options):
        torch.testing.assert_close(ours, by_hand, rtol=0, atol=1e-5)
        assert stats.compression_ratio == pytest.approx(25 / 3, rel=0.002)


def streamed(rank, precision):
    def start():
        options = {"precision": precision, "fragments": 2, "overlap": 2, "outer_momentum": 0.5}
        return Script("optimizer", method="diloco", ratio=60, **options)

    whole = start()
    saved_at = whole.method.every + 1
    whole.train(rank, saved_at).weights()
    assert whole.rounds.in_flight
    resumed = start().load(copy.deepcopy(whole.state()))
    ends = [flat(s.train(rank, 120, saved_at).model) for s in (whole, resumed)]
    loss = whole.test_loss()
    return ends, loss, whole.exchange.stats(), whole.method.every


@pytest.mark.parametrize(
    ("precision", "turn", "share_bytes"), [("bf16", 16, 2 * 2145), ("int4", 4, 66 * 17)]
)
def test_streaming_diloco_resumes_with_a_fragment_in_flight_and_counts_it(
    precision, turn, share_bytes
):
    for ends, loss, stats, found_turn in run_ranks(3, streamed, precision):
        assert all_equal(ends)
        assert loss < 0.35
        assert found_turn == turn
        assert stats.compression_ratio >= 60
        assert stats.bytes_sent == stats.steps // turn * 2 * (6 + 2 * share_bytes)


def stopping_early_while_streaming(rank):
    options = {"fragments": 2, "overlap": 2}
    Script("optimizer", method="diloco", ratio=7.9, **options).train(rank, 5 + 9 * rank).weights()


def test_streaming_diloco_tells_of_a_rank_that_has_stopped():
    for error in outcomes(2, stopping_early_while_streaming):
        assert isinstance(error, RankMismatchError)
        assert "rank 0" in str(error)


def overlapping_too_far(rank):
    Script("optimizer", method="diloco", ratio=7.9, fragments=2, overlap=4)


def test_diloco_refuses_an_overlap_that_reaches_the_next_exchange():
    for error in outcomes(2, overlapping_too_far):
        assert isinstance(error, SetupError)
        assert "every 4 steps at this ratio, so overlap must be at most 3" in str(error)


def sparse_rounds(rank, ratio):
    options = {"period": 3, "outer_lr": 0.8, "error_decay": 0.5}
    script, alone = Script("optimizer", method="sparseloco", ratio=ratio, **options), Script("none")
    rounds, method = [], script.method
    for first in (0, 3):
        start, error = flat(script.model), method.state["error"].clone()
        alone.model.load_state_dict(script.model.state_dict())
        owed = 0.5 * error + 0.8 * (start - flat(alone.train(rank, 3, first).model))
        script.train(rank, 3, first)
        rounds.append((owed, owed - method.state["error"], start - flat(script.model)))
    return rounds, method.count, script.exchange.stats().compression_ratio


def test_sparseloco_sends_the_largest_of_each_chunk_at_four_levels_and_keeps_the_rest():
    ranks = run_ranks(2, sparse_rounds, 200)
    (rounds, count, ratio), (others, *_) = ranks
    assert 200 <= ratio < 205
    assert SIZE * 4 * 3 / ratio / (4 * count) < 1.3  # bytes for a value with its index
    for (owed, sent, move), (_, sent_by_other, _) in zip(rounds, others, strict=True):
        torch.testing.assert_close(move, (sent + sent_by_other) / 2)
        for owed_part, sent_part in zip(owed.chunk(4), sent.chunk(4), strict=True):
            largest = owed_part.abs().topk(count).indices.sort().values
            assert torch.equal((sent_part.abs() > 1e-6).nonzero().flatten(), largest)
            assert len(sent_part[largest].bfloat16().unique()) == 4
            assert torch.equal(sent_part[largest].sign(), owed_part[largest].sign())
            sizes = sent_part[largest].abs().bfloat16()
            for level in sizes.unique():
                stands_for = owed_part[largest][sizes == level].abs()
                assert float(stands_for.mean()) == pytest.approx(float(level), rel=0.01)


def at_a_high_ratio(rank):
    script = Script("optimizer", method="sparseloco", ratio=50_000).train(rank, 100)
    return script.method.period, script.exchange.stats().compression_ratio


def test_sparseloco_waits_longer_where_one_value_a_chunk_is_too_much():
    period, ratio = run_ranks(2, at_a_high_ratio)[0]
    assert 15 < period < 100
    assert ratio >= 50_000
