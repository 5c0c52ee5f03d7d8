"""`global_weights()` costs few bytes or none, scores as the exact mean, and changes nothing."""

import pytest
import torch

from harness.ranks import run_ranks
from tests.support.scripts import Script, all_equal, flat, loss_of, mlp


def validate(script, **how):
    """The weights, their loss, and their bytes as a share of a dense exchange's."""
    before = script.optimizer.stats()
    with script.optimizer.global_weights(**how), torch.no_grad():
        seen = flat(script.model), float(loss_of(script.model, 999, 999, 2000))
    sent = script.optimizer.stats().other_bytes - before.other_bytes
    return *seen, sent / before.dense_bytes * before.steps


def validate_early_and_late(rank):
    script, undisturbed = (Script("optimizer", mlp(width=256), ratio=100) for _ in range(2))
    seen = []
    for first, steps in (0, 20), (20, 380):
        script.train(rank, steps, first)
        seen.append((validate(script), validate(script, exact=True)))
    assert torch.equal(flat(script.model), flat(undisturbed.train(rank, 400).model))
    return seen


@pytest.mark.parametrize("replicas", [2, 3])
def test_a_validation_takes_two_bits_a_value_at_first_and_then_nothing(replicas):
    ranks = run_ranks(replicas, validate_early_and_late)
    for time, (least, most) in enumerate([(0.06, 0.07), (0, 0.001)]):
        assert all_equal([seen[time][0][0] for seen in ranks])
        (_, loss, share), (_, exact_loss, exact_share) = ranks[0][time]
        assert least < share < most
        assert exact_share == pytest.approx(1, abs=0.01)
        assert loss == pytest.approx(exact_loss, abs=0.02)


def count_all_bytes(rank):
    script = Script("optimizer", mlp(width=256), ratio=100).train(rank, 50)
    before = script.optimizer.stats()
    script.optimizer.finish()
    return before, script.optimizer.stats()


def test_the_overall_ratio_counts_the_exact_mean_at_the_end():
    before, after = run_ranks(2, count_all_bytes)[0]
    assert before.compression_ratio == after.compression_ratio > 100
    assert before.overall_ratio > 85
    assert after.overall_ratio == pytest.approx(50 / (50 / before.overall_ratio + 1), rel=0.02)
