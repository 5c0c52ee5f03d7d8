"""What makes each method the one in its paper."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from gsbp_ray import Setup
from gsbp_ray.compression.baselines import shared_draws
from gsbp_ray.compression.registry import make_method
from gsbp_ray.compression.settings import ExchangeSettings
from gsbp_ray.transport.channel import Channel
from gsbp_ray.transport.torch_transport import TorchTransport
from harness.ranks import run_ranks
from tests.support.scripts import Script, all_equal, flat

SHAPES = [torch.Size(shape) for shape in [(40, 50), (40,), (8, 4, 3, 3), (3,)]]
SIZE = sum(shape.numel() for shape in SHAPES)


def gradient(rank, step):
    return torch.randn(SIZE, generator=torch.Generator().manual_seed(100 * step + rank))


def constant(rank, step):
    return gradient(rank, 0)


def zeros(rank, step):
    return torch.zeros(SIZE)


def drive(rank, name, steps, ratio=10, source=gradient, **options):
    """Feeds a method gradients directly."""
    setup = Setup(Channel(TorchTransport(), torch.device("cpu")), SHAPES, ratio, seed=0)
    method = make_method(ExchangeSettings(name, ratio, 0, None, options), setup)
    outputs, sent = [], []
    for step in range(steps):
        before = setup.channel.bytes_sent
        outputs.append(method.average(source(rank, step)))
        sent.append(setup.channel.bytes_sent - before)
        method.steps += 1
    return {"outputs": torch.stack(outputs), "sent": sent, "state": method.state} | {
        "count": getattr(method, "count", None)
    }


def mean_inputs(workers, steps, source=gradient):
    return torch.stack(
        [sum(source(r, step) for r in range(workers)) / workers for step in range(steps)]
    )


@pytest.mark.parametrize("name", ["gsbp-plain", "topk", "randomk", "powersgd"])
def test_with_error_feedback_input_equals_output_plus_residual(name):
    ranks = run_ranks(3, drive, name, 25)
    residual = sum(seen["state"]["residual"] for seen in ranks) / 3
    assert residual.norm() > 1
    total = ranks[0]["outputs"].sum(0) + residual
    torch.testing.assert_close(total, mean_inputs(3, 25).sum(0), rtol=0, atol=1e-4)


@pytest.mark.parametrize("name", ["gsbp-plain", "topk", "randomk", "powersgd", "qsgd"])
def test_zero_gradients_give_zeros(name):
    assert not run_ranks(2, drive, name, 3, source=zeros)[0]["outputs"].any()


def test_topk_sends_each_ranks_largest_values():
    seen = run_ranks(2, drive, "topk", 1)[0]
    assert seen["sent"][0] < 3 * seen["count"]
    expected = torch.zeros(SIZE)
    for rank in range(2):
        chosen = gradient(rank, 0).abs().topk(seen["count"]).indices
        expected[chosen] += gradient(rank, 0)[chosen].bfloat16() / 2
    assert torch.equal(seen["outputs"][0], expected)


def test_dgc_accumulates_velocity_and_masks_it_where_it_sent():
    state = run_ranks(2, drive, "dgc", 2, momentum=0.5)[0]["state"]
    first, second = gradient(0, 0), gradient(0, 1)
    before = run_ranks(2, drive, "dgc", 1, momentum=0.5)[0]["state"]
    sent_first, sent_now = before["velocity"] == 0, state["velocity"] == 0
    velocity = 0.5 * first * ~sent_first + second
    owed = before["residual"] + velocity
    assert sent_now.any()
    assert owed[sent_now].abs().min() >= owed[~sent_now].abs().max()
    torch.testing.assert_close(before["residual"], first - first.bfloat16() * sent_first)
    torch.testing.assert_close(state["velocity"], velocity * ~sent_now)
    torch.testing.assert_close(state["residual"], owed - owed.bfloat16() * sent_now)


def test_dgc_warms_up_exponentially_from_a_quarter():
    ranks = (run_ranks(2, drive, "dgc", n, 100, momentum=0.9, warmup_steps=4) for n in range(1, 7))
    sent = [int((first["state"]["velocity"] == 0).sum()) for first, _ in ranks]
    assert sent[0] == round(SIZE / 4)
    assert sent[1] / sent[0] == pytest.approx(sent[3] / sent[2], rel=0.05)
    assert sent[3] > sent[4] == sent[5]


def test_dgc_clips_each_ranks_gradient():
    seen = run_ranks(4, drive, "dgc", 1, momentum=0.9, clip_norm=2.0)[0]
    kept = seen["state"]["velocity"] != 0
    expected = gradient(0, 0) / gradient(0, 0).norm()  # 2 / sqrt(4)
    torch.testing.assert_close(seen["state"]["residual"][kept], expected[kept])


def dgc_two_ways(rank):
    taken_over = Script("optimizer", method="dgc").train(rank, 10)
    own = Script("optimizer", method="dgc", momentum=0.9)
    own.inner.param_groups[0]["momentum"] = 0
    return (
        taken_over.weights(),
        own.train(rank, 10).weights(),
        taken_over.inner.param_groups[0]["momentum"],
    )


def test_dgc_takes_over_the_optimizers_momentum_and_gives_it_back():
    taken_over, own, momentum = run_ranks(2, dgc_two_ways)[0]
    assert torch.equal(taken_over, own)
    assert momentum == 0.9


def test_gsbp_plain_pays_for_its_refreshes_and_prefers_large_gradients():
    seen = run_ranks(2, drive, "gsbp-plain", 40, source=constant)[0]
    assert [step for step, sent in enumerate(seen["sent"]) if sent == 4 * SIZE] == [0, 20]
    assert 10 <= 40 * 4 * SIZE / sum(seen["sent"]) < 10.3
    mean = mean_inputs(2, 1)[0]
    assert mean[seen["outputs"][1] != 0].abs().mean() > 1.6 * mean.abs().mean()
    drawn = (seen["outputs"][21:] != 0).sum(0)
    torch.testing.assert_close(
        seen["state"]["posterior"], seen["outputs"][20].square() * 0.9**drawn
    )


def test_shared_draws_are_uniform_and_unrelated():
    generator, cpu = torch.Generator().manual_seed(0), torch.device("cpu")
    first, second = (shared_draws.uniform(200_000, generator, cpu) for _ in range(2))
    assert 0 < first.min() < first.max() <= 1
    assert (first.histc(20, 0, 1) - 10_000).abs().max() < 400  # 4 standard deviations
    neighbours = [first, second, *(first.roll(distance) for distance in (1, 2, 256, 65_536))]
    assert torch.corrcoef(torch.stack(neighbours)).triu(1).abs().max() < 0.01


def test_randomk_draws_uniformly():
    hits = (run_ranks(2, drive, "randomk", 300)[0]["outputs"] != 0).float()
    assert len(set(hits.sum(1).tolist())) == 1
    assert 0.03 < hits.mean(0).min() < hits.mean(0).max() < 0.18


@pytest.mark.parametrize(("ratio", "bits"), [(3, 8), (7, 4), (12, 2)])
def test_qsgd_is_unbiased_and_packs_its_bits(ratio, bits):
    seen = run_ranks(2, drive, "qsgd", 400, ratio, source=constant)[0]
    errors = seen["outputs"] - mean_inputs(2, 1)[0]
    assert errors.mean(0).norm() < 0.07 * errors[0].norm()  # 1 / sqrt(400) without bias
    assert seen["sent"][0] == 5 * (4 + 512 * bits // 8)


def test_signsgd_is_a_majority_vote_of_one_bit_a_value():
    seen = run_ranks(3, drive, "signsgd", 2)[0]
    for step in range(2):
        votes = sum(gradient(rank, step).sign() for rank in range(3))
        assert torch.equal(seen["outputs"][step], votes.sign())
    assert seen["sent"][0] == pytest.approx(2 * 2 / 3 * SIZE / 8, rel=0.02)


def test_signsgd_does_not_drift_without_a_gradient():
    assert not run_ranks(2, drive, "signsgd", 4, source=zeros)[0]["outputs"].sum(0).any()


def rank_one(rank, step):
    generator = torch.Generator().manual_seed(0)
    parts = [
        torch.outer(*(torch.randn(n, generator=generator) for n in (s[0], s.numel() // s[0])))
        for s in SHAPES
    ]
    return (rank + 1) * (step > 0) * torch.cat([part.flatten() for part in parts])


def test_powersgd_is_exact_at_low_rank_also_after_a_step_without_gradient():
    seen = run_ranks(2, drive, "powersgd", 5, source=rank_one)[0]
    owed = (mean_inputs(2, 5, rank_one) - seen["outputs"]).cumsum(0)
    # One step finds a factor, and the next sends all that is owed.
    assert owed[1].abs().max() > 1
    assert owed[2::2].abs().max() < 1e-4


def test_powersgd_sends_its_factors_in_turn_and_so_affords_twice_the_rank():
    sent = run_ranks(2, drive, "powersgd", 4)[0]["sent"]
    assert sent == 2 * [4 * (2 * (40 + 8) + 40 + 3), 4 * (2 * (50 + 36) + 40 + 3)]


def local_steps(rank, precision):
    script = Script("optimizer", method="local-sgd", ratio=3.9, precision=precision)
    return torch.stack([flat(script.train(rank, 1, step).model) for step in range(8)])


@pytest.mark.parametrize(("precision", "together"), [("fp32", [3, 7]), ("bf16", [1, 3, 5, 7])])
def test_local_sgd_averages_every_h_steps(precision, together):
    first, second = run_ranks(2, local_steps, precision)
    assert [step for step in range(8) if torch.equal(first[step], second[step])] == together


def largest_half(rank, form, method, dtype):
    model = nn.Linear(4, 1, bias=False).to(dtype)
    script = Script(form, model, method, None, torch.optim.SGD(model.parameters(), lr=0))
    script.module(torch.full((1, 4), 65504, dtype=dtype)).sum().backward()
    script.optimizer.step()
    return model.weight.grad.float()


@pytest.mark.parametrize("form", ["optimizer", "hook"])
@pytest.mark.parametrize(
    ("method", "dtype"),
    [("fp16", torch.float32), ("fp16", torch.float16), ("dense", torch.float16)],
)
def test_finite_fp16_values_do_not_overflow_in_the_sum(form, method, dtype):
    gradients = run_ranks(3, largest_half, form, method, dtype)
    assert all_equal(gradients)
    assert gradients[0].flatten().tolist() == pytest.approx([65504] * 4, rel=1e-3)


def dense_against_ddp(rank, form):
    ours = Script(form, method="dense", ratio=None).train(rank, 10)
    return ours.weights(), Script("ddp").train(rank, 10).weights()


@pytest.mark.parametrize("form", ["optimizer", "hook"])
def test_dense_is_stock_ddp(form):
    assert all_equal(run_ranks(2, dense_against_ddp, form)[0])


def starts_during_backward(rank, method):
    script = Script("hook", method=method, ddp={"bucket_cap_mb": 0.005}).train(rank, 2)
    channel, calls = script.method.channel, []
    before = channel.calls
    script.model[0].weight.register_hook(lambda _: calls.append(channel.calls - before))
    script.train(rank, 1)
    return calls[0]


@pytest.mark.parametrize("method", ["dense", "fp16", "bf16"])
def test_casts_keep_ddps_overlap(method):
    assert run_ranks(2, starts_during_backward, method)[0] > 0


def strided_reduction(rank):
    with pytest.raises(ValueError, match="contiguous"):
        Channel(TorchTransport(dist.group.WORLD), torch.device("cpu")).all_reduce(
            torch.ones(8)[::2]
        )


def test_a_strided_tensor_is_refused_before_gloo_reduces_it_wrongly():
    run_ranks(1, strided_reduction)
