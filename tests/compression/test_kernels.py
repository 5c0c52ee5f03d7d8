import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gsbp_ray.compression.blocks import Blocks
from gsbp_ray.compression.gsbp.kernels import cpu, reference, wire
from gsbp_ray.compression.gsbp.kernels.arguments import Draw, Landing, Mean, SharedTensors
from gsbp_ray.compression.gsbp.kernels.posterior import OCTAVE, Posterior, rate_bytes, step_salt
from gsbp_ray.compression.gsbp.update_rule import UpdateRule
from gsbp_ray.compression.replica import checksums, checksums_cpu
from gsbp_ray.compression.replica.local_weights import LocalWeights
from gsbp_ray.exchange.hub.server.reduction import Reducer
from gsbp_ray.spec.methods import GsbpOptions
from tests.support import kernel_checks

CPU = torch.device("cpu")
seeded = settings(derandomize=True, deadline=None, max_examples=40, database=None)


@pytest.mark.parametrize("rule", kernel_checks.RULES.values(), ids=kernel_checks.RULES)
@pytest.mark.parametrize("types", [kernel_checks.FP32, kernel_checks.MIXED], ids=["fp32", "mixed"])
@seeded
@given(
    st.lists(st.integers(1, 400), min_size=4, max_size=12), st.integers(1, 4), st.integers(0, 99)
)
def test_numba_codec_agrees_with_the_oracle(rule, types, sizes, replicas, seed):
    kernel_checks.check_codec(cpu, "cpu", rule, sizes, replicas, seed, types)


@pytest.mark.parametrize("kernels", [cpu, reference], ids=["numba", "oracle"])
def test_inf_and_nan_are_marked_and_never_reach_the_global_weights(kernels):
    kernel_checks.check_headers(kernels, "cpu")


@pytest.mark.parametrize(
    "options",
    [{}, {"temperature": 0}, {"temperature": 10}, {"likelihood": False}, {"prior": False}],
    ids=str,
)
def test_numba_sampler_agrees_with_the_oracle(options):
    kernel_checks.check_sampler(cpu, "cpu", options=GsbpOptions(**options))


@pytest.mark.parametrize("module", [checksums_cpu, checksums], ids=["numba", "oracle"])
def test_spans_give_the_checksums_that_torch_does(module):
    kernel_checks.check_checksums(module.sum_spans, "cpu")


def test_numba_rounds_half_precision_weights_as_torch_does():
    kernel_checks.check_rounding(cpu, "cpu")


def test_a_block_whose_update_opposes_its_momentum_takes_plain_averages_for_a_while():
    rule = UpdateRule(overshoot=1.25, outer_momentum=0.5, bits=1, restart_margin=32, cooldown=2)
    blocks = Blocks([128], CPU)
    shared = SharedTensors.zeros(blocks, has_momentum=True)
    velocity = shared.velocity.fill_(1).view(2, 64)
    velocity[0, :47] = velocity[1, :48] = -1
    velocity[0, 47] = -2  # opposed too, but too large to be reversed
    mean, moves = Mean(encoded(torch.ones(128), bits=1)[None, None]), []
    for _ in range(3):
        cpu.land(blocks, shared, rule, Landing(torch.arange(2), mean))
        moves.append(-shared.weights[63::64])
        shared.weights.zero_()
    mean = 0.7875
    assert moves[0][0] == pytest.approx(1.25 * mean + 0.5 * (0.5 + 1.25 * mean))
    u = float(torch.tensor(mean).bfloat16()) / mean  # as it is stored
    assert [m[1] / mean for m in moves] == pytest.approx([1, 1, 1.25 + 0.5 * (0.5 * u + 1.25)])


def encoded(residual, bits=2):
    blocks = Blocks([len(residual)], CPU)
    local = LocalWeights([torch.zeros_like(residual)])
    records = torch.zeros(1, blocks.count, wire.record_size(bits), dtype=torch.uint8)
    cpu.encode(blocks, torch.arange(blocks.count), residual, local, records)
    return records[0]


def test_the_wire_format_byte_by_byte():
    residual = torch.full((64,), 0.5)
    residual[[0, 9]] = -0.5
    residual[[1, 62, 63]] = torch.tensor([4.0, -4.0, 4.0])  # the RMS is 0.994
    signs, large = [1, 2, 0, 0, 0, 0, 0, 64], [2, 0, 0, 0, 0, 0, 0, 192]
    assert encoded(residual).tolist() == [[192, *signs, *large]]
    decoded = reference.decode(encoded(residual))[0]
    assert decoded[[0, 1, 2, 62]].tolist() == pytest.approx([-0.525, 1.575, 0.525, -1.575])


def test_one_bit_a_value_is_the_scale_and_the_signs():
    residual = torch.ones(64)
    residual[[0, 9]] = -1
    assert encoded(residual, bits=1).tolist() == [[192, 1, 2, 0, 0, 0, 0, 0, 0]]
    torch.testing.assert_close(reference.decode(encoded(residual, bits=1))[0], 0.7875 * residual)


def test_the_code_leaves_an_eighth_of_a_gaussian_residual():
    residual = 1e-3 * torch.randn(64_000, generator=torch.Generator().manual_seed(0))
    left = residual - reference.decode(encoded(residual)).flatten()
    assert 0.11 < left.square().sum() / residual.square().sum() < 0.13


def test_a_short_block_is_scaled_by_its_own_values():
    assert encoded(torch.tensor([2.0, -2.0]))[0, 0] == wire.UNIT + 4


def test_a_zero_block_decodes_to_zeros():
    assert not reference.decode(encoded(torch.zeros(100))).any()


def test_kernels_are_never_handed_a_remainder_that_does_not_fit():
    state = {"remainders": {0: {"start": 1, "values": torch.zeros(64)}}, "keeping_zeros": (0,)}
    with pytest.raises(ValueError, match="does not fit"):
        LocalWeights([torch.zeros(64)]).load_state_dict(state)


def test_energy_follows_its_formula():
    posterior = Posterior(2, CPU).configure(1, GsbpOptions())
    posterior.energy[:] = OCTAVE // 2 * 3  # an energy of 8
    posterior.age[:] = 4
    terms = torch.full((1, 1, 1, 17), wire.UNIT + 4, dtype=torch.uint8)  # an RMS of 2
    cpu.learn(posterior, Draw(torch.tensor([1]), posterior.age[1:]), terms, rate_bytes(0.25, CPU))
    energies = (2 ** (posterior.energy / (OCTAVE / 2))).tolist()
    assert energies == pytest.approx([8, 0.7 * 8 + 0.3 * (2 / 0.25) ** 2 / 4], rel=0.03)
    assert posterior.age.tolist() == [4, 0]


@pytest.mark.parametrize("temperature", [1, 0.5])
def test_a_single_draw_follows_the_posterior(temperature):
    amplitudes, ages = torch.tensor([1.0, 2, 4, 1]), torch.tensor([1, 2, 1, 3])
    posterior = Posterior(4, CPU).configure(1, GsbpOptions(temperature))
    posterior.energy[:] = OCTAVE * amplitudes.log2()
    counts = torch.zeros(4)
    for step in range(8000):
        posterior.age[:] = ages - 1
        counts[cpu.draw(posterior, 1, step_salt(0, step)).blocks] += 1
    expected = ((amplitudes / amplitudes.mean() + 0.05) * ages) ** (1 / temperature)
    assert (counts / 8000).tolist() == pytest.approx((expected / expected.sum()).tolist(), abs=0.02)


@pytest.mark.parametrize("kernels", [cpu, reference])
@pytest.mark.parametrize(("least_age", "draws"), [(1, 12), (2, 6)])
def test_the_least_age_holds_back_even_the_largest_block(kernels, least_age, draws):
    posterior = Posterior(6, CPU).configure(2, GsbpOptions(), least_age)
    posterior.energy[0] = 0
    posterior.age[:] = 1
    for step in range(12):
        drawn = kernels.draw(posterior, 2, step_salt(0, step)).blocks
        posterior.age[drawn] = 0
        draws -= 0 in drawn
    assert draws == 0


def test_with_no_energy_and_no_temperature_blocks_take_turns():
    posterior = Posterior(6, CPU).configure(2, GsbpOptions(temperature=0))
    turns = []
    for step in range(4):
        turns.append(cpu.draw(posterior, 2, step).blocks.tolist())
        posterior.age[turns[-1]] = 0
    assert turns == [[0, 1], [2, 3], [4, 5], [0, 1]]


@pytest.mark.parametrize("kernels", [cpu, reference])
def test_the_drift_is_taken_off_gradients_in_the_order_of_their_memory(kernels):
    gradients = [
        torch.zeros(2, 3, 5, 7).to(memory_format=torch.channels_last),
        None,
        torch.zeros(9),
    ]
    kernels.correct(Blocks([210, 4, 9], CPU), torch.arange(223).bfloat16(), gradients)
    assert torch.equal(gradients[0].permute(0, 2, 3, 1).flatten(), -torch.arange(210.0))
    assert torch.equal(gradients[2], -torch.arange(214.0, 223))


@pytest.mark.parametrize(("follows_drifts", "least", "most"), [(False, 0.5, 1), (True, 0, 0.05)])
def test_a_hub_pays_back_what_its_rounding_has_held_from_the_drifts(follows_drifts, least, most):
    torch.manual_seed(0)
    reducer, steady = Reducer(Blocks([6400], CPU)), torch.randn(6400)
    if follows_drifts:
        reducer.follow_drifts()
    sites, held = [encoded(steady)[None], encoded(torch.randn(6400))[None]], []
    exact = reference.decode(torch.cat(sites)).mean(0)
    for _ in range(200):
        mean = reducer.mean(torch.arange(100), [(records, 0.5) for records in sites], bits=2)
        held.append((exact - reference.decode(mean)).flatten())
    assert least < torch.stack(held).cumsum(0)[100:].mean(0).norm() / exact.norm() < most
