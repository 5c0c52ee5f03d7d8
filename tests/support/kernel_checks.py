"""Compares a set of kernels with the torch reference. Needs torch alone."""

import torch

from gsbp_ray.compression.gsbp.kernels import reference, wire
from gsbp_ray.compression.gsbp.kernels.blocks import Blocks, Momentum
from gsbp_ray.compression.gsbp.kernels.posterior import IN_FLIGHT, Posterior, step_salt
from gsbp_ray.compression.gsbp.update_rule import UpdateRule
from gsbp_ray.compression.replica.checksums import checksums
from gsbp_ray.compression.replica.masters import absorb_in_chunks
from gsbp_ray.spec.methods import GsbpOptions

AWKWARD_SIZES = [1, 63, 64, 65, 10, 1000, 128, 7, 640, 300]
GUARD = 12345.0
RULES = {
    "plain": UpdateRule(),
    "stride": UpdateRule(stride=0.6, overshoot=1.3),
    "momentum": UpdateRule(overshoot=1.2, outer_momentum=0.7),
    "one bit": UpdateRule(overshoot=1.4, outer_momentum=0.8, bits=1),
    "restarts": UpdateRule(overshoot=1.3, outer_momentum=0.8, bits=1, restart_margin=4, cooldown=3),
}


def make_replica(sizes, seed, device):
    """Tensors at odd addresses in one buffer, with a guard value between each two."""
    generator = torch.Generator().manual_seed(seed)
    buffer = torch.full((2, sum(sizes) + len(sizes)), GUARD)
    spans = list(
        zip(torch.tensor([0, *sizes]).add(1).cumsum(0).sub(1).tolist(), sizes, strict=False)
    )
    for index, (start, size) in enumerate(spans):
        # From below the smallest scale to above the largest; every fourth has no residual.
        scale = 10 ** float(torch.empty(()).uniform_(-17, 6, generator=generator))
        x = scale * torch.randn(size, generator=generator)
        residual = scale * torch.randn(size, generator=generator) * (index % 4 != 3)
        buffer[:, start : start + size] = torch.stack([x, x - residual])
    buffer = buffer.to(device)
    blocks = Blocks(sizes, buffer.device)
    blocks.bind(*([row[start : start + size] for start, size in spans] for row in buffer))
    return blocks, buffer


def strided_records(replicas, share, device, bits=2):
    """As in a payload, where each row follows a header."""
    size = wire.record_size(bits)
    payload = torch.zeros(replicas, 6 + share * size, dtype=torch.uint8, device=device)
    return payload[:, 6:].unflatten(1, (share, size))


def check_codec(kernels, device, rule, sizes=AWKWARD_SIZES, replicas=3, seed=0):
    (ours, our_buffer), (oracle, oracle_buffer) = (
        make_replica(sizes, seed, place) for place in (device, "cpu")
    )
    share = ours.count // replicas
    order = torch.randperm(ours.count, generator=torch.Generator().manual_seed(seed))
    drawn = order[: share * replicas].sort().values

    sent, expected_sent = (
        strided_records(replicas, share, place, rule.bits) for place in (device, "cpu")
    )
    kernels.encode(ours, drawn.to(device), sent)
    reference.encode(oracle, drawn, expected_sent)
    assert torch.equal(sent.cpu(), expected_sent)

    # The rows of `sent` are valid records, so they can stand in for the peers' too.
    reduced = torch.zeros(sent.shape[1:], dtype=torch.uint8, device=device)
    expected_reduced = torch.zeros(sent.shape[1:], dtype=torch.uint8)
    kernels.reduce(ours, drawn[-share:].to(device), sent, reduced, rule)
    reference.reduce(oracle, drawn[-share:], expected_sent, expected_reduced, rule)
    assert torch.equal(reduced.cpu(), expected_reduced)
    assert torch.equal(our_buffer.cpu(), make_replica(sizes, seed, "cpu")[1]), "no weight moved yet"
    kernels.feed_back(ours, drawn[-share:].to(device), sent, reduced, rule)
    reference.feed_back(oracle, drawn[-share:], expected_sent, expected_reduced, rule)

    expected = Momentum.at_rest(ours.count, "cpu")
    expected.velocity.normal_(generator=torch.Generator())
    outer = Momentum(*(tensor.to(device, copy=True) for tensor in expected))
    # The owners' means, and then the records that two replicas have swapped.
    both = torch.stack([expected_sent.flip(0), expected_sent.flip(1)])
    for terms in both[:1], both:
        kernels.apply(ours, drawn.to(device), sent, terms.to(device), outer, rule)
        reference.apply(oracle, drawn, expected_sent, terms, expected, rule)
    assert torch.equal(outer.velocity.cpu(), expected.velocity), "u must agree to the bit"
    assert torch.equal(outer.cooldown.cpu(), expected.cooldown)
    assert torch.equal(our_buffer[0].cpu(), oracle_buffer[0]), "x must agree to the bit"
    torch.testing.assert_close(our_buffer[1].cpu(), oracle_buffer[1], rtol=1e-5, atol=0)
    assert (our_buffer == GUARD).sum() == 2 * len(sizes)


def check_non_finite(kernels, device):
    shared = [torch.zeros(3 * wire.BLOCK, device=device)]
    local = [torch.ones(3 * wire.BLOCK, device=device)]
    local[0][5], local[0][70] = torch.inf, torch.nan
    blocks, drawn = Blocks([3 * wire.BLOCK], shared[0].device), torch.arange(3, device=device)
    blocks.bind(shared, local)
    sent = strided_records(1, 3, device)
    kernels.encode(blocks, drawn, sent)
    assert sent[0, :, 0].tolist() == [wire.NON_FINITE, wire.NON_FINITE, wire.UNIT]
    outer = Momentum.at_rest(3, device)
    kernels.apply(blocks, drawn, sent, sent[None], outer, RULES["momentum"])
    assert not outer.velocity[:2].any()
    assert not shared[0][: 2 * wire.BLOCK].any()


def check_checksums(checksummer, device):
    """They follow each value, its sign and its place, past the end of any chunk."""
    generator = torch.Generator().manual_seed(0)
    kinds = [(2**18 + 9, torch.float32), (9000, torch.bfloat16), (7, torch.float16)]
    tensors = [torch.randn(size, generator=generator).to(device, dtype) for size, dtype in kinds]
    read, seen = checksummer(tensors), []
    for change in torch.clone, torch.neg, torch.zeros_like:
        for tensor in tensors:
            tensor[-2:] = change(tensor[-2:])
        seen.append(read().cpu())
        assert torch.equal(seen[-1], checksums([tensor.cpu() for tensor in tensors]))
    for tensor in tensors:
        tensor[:2] = tensor[:2].flip(0)
    assert len(torch.cat([*seen, read().cpu()]).unique()) == 12


def check_masters(absorber, device):
    """Halves that have stepped, among them to inf and NaN, and masters that lie on a tie."""
    generator = torch.Generator().manual_seed(0)
    masters, halves = [], []
    for size, dtype in [(5000, torch.bfloat16), (7, torch.float16), (65, torch.bfloat16)]:
        master = torch.randn(size, generator=generator)
        master[2:4] = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8])
        half = master.to(dtype) + 0.01 * torch.randn(size, generator=generator).to(dtype)
        half[:2], half[2:4] = torch.tensor([torch.inf, torch.nan]), master[2:4]
        masters.append(master)
        halves.append(half)
    ours = [[tensor.to(device, copy=True) for tensor in own] for own in (masters, halves)]
    absorber(*ours)()
    absorb_in_chunks(masters, halves)
    torch.testing.assert_close(
        ours, [masters, halves], rtol=0, atol=0, equal_nan=True, check_device=False
    )


def check_sampler(kernels, device, blocks=1500, count=60, steps=100, options=None, seed=0):
    ours, oracle = (
        Posterior(blocks, torch.device(place)).configure(count, options or GsbpOptions())
        for place in (device, "cpu")
    )
    generator = torch.Generator().manual_seed(seed)
    scales = torch.randint(100, 200, (blocks,), generator=generator, dtype=torch.uint8)
    scales[::5] = wire.ZERO
    for step in range(steps):
        if step == steps // 2:
            ours.age[::3] = oracle.age[::3] = IN_FLIGHT
        drawn = kernels.draw(ours, count, step_salt(seed, step))
        expected = reference.draw(oracle, count, step_salt(seed, step))
        assert torch.equal(drawn.cpu(), expected), f"step {step}"
        assert step < steps // 2 or (expected % 3).all(), "no block in flight is drawn"
        records = torch.zeros(1, count, wire.record_size(1 + step % 2), dtype=torch.uint8)
        records[0, :, 0] = scales[expected]
        rate = torch.tensor(-300 + step, dtype=torch.int32)
        kernels.learn(ours, drawn, records.to(device), rate.to(device))
        reference.learn(oracle, expected, records, rate)
        assert torch.equal(ours.energy.cpu(), oracle.energy)
        assert torch.equal(ours.age.cpu(), oracle.age)
