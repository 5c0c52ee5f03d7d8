"""Compares a set of kernels with the torch reference. Needs torch alone."""

from functools import partial
from types import SimpleNamespace

import torch

from gsbp_ray.compression.blocks import BLOCK, Blocks
from gsbp_ray.compression.checks.status import EDITED, HEADER_BYTES, Status, fields_of
from gsbp_ray.compression.gsbp.kernels import reference, wire
from gsbp_ray.compression.gsbp.kernels.arguments import (
    DriftUpdate,
    Header,
    Landing,
    Mean,
    SharedTensors,
)
from gsbp_ray.compression.gsbp.kernels.posterior import IN_FLIGHT, Posterior, rate_bytes, step_salt
from gsbp_ray.compression.gsbp.method import records_in
from gsbp_ray.compression.gsbp.update_rule import UpdateRule
from gsbp_ray.compression.replica.checksums import Spans, checksums
from gsbp_ray.compression.replica.local_weights import LocalWeights
from gsbp_ray.spec.methods import GsbpOptions

AWKWARD_SIZES = [1, 63, 64, 65, 10, 1000, 128, 7, 640, 300]
GUARD = 12288.0
RULES = {
    "plain": UpdateRule(),
    "stride": UpdateRule(stride=0.6, overshoot=1.3),
    "momentum": UpdateRule(overshoot=1.2, outer_momentum=0.7),
    "one bit": UpdateRule(1, 1.4, 0.9, bits=1, direct_gain=2.75, momentum_gain=0.25),
    "restarts": UpdateRule(overshoot=1.3, outer_momentum=0.8, bits=1, restart_margin=4, cooldown=3),
}
FP32, MIXED = (torch.float32,), (torch.float32, torch.bfloat16, torch.float32)
ALL_TYPES = (*MIXED, torch.float16)


def make_replica(sizes, seed, device, types=FP32, has_momentum=True):
    """Its tensors lie at odd addresses between guard values, and every other one keeps zeros."""
    generator, device = torch.Generator().manual_seed(seed), torch.empty(0, device=device).device
    # Every third is a table, with rows as long as its largest odd factor or a fifth of it.
    widths = [(s // 5 if s % 5 == 0 else s // (s & -s)) * (i % 3 == 2) for i, s in enumerate(sizes)]
    blocks, buffers, shared = Blocks(sizes, device, widths), [], []
    for index, size in enumerate(sizes):
        dtype = types[index % len(types)]
        # From below the smallest scale to above the largest; every fourth has no residual.
        powers = (-3, 2) if dtype == torch.float16 else (-17, 6)
        scale = 10 ** float(torch.empty(()).uniform_(*powers, generator=generator))
        shared.append(x := scale * torch.randn(size, generator=generator))
        own = x - scale * torch.randn(size, generator=generator) * (index % 4 != 3)
        own[size // 2 :: 3] *= index % 2 == 0 or types == FP32
        buffers.append(torch.nn.functional.pad(own, (1, 1), value=GUARD).to(device, dtype))
    local = LocalWeights([buffer[1:-1] for buffer in buffers], widths)
    tensors = SharedTensors.zeros(blocks, has_momentum)
    tensors.weights.copy_(torch.cat(shared))
    tensors.velocity.copy_(torch.randn(len(tensors.velocity), generator=generator))
    drift = torch.randn(blocks.size, generator=generator).to(device, torch.bfloat16)
    scales = torch.rand(blocks.count, generator=generator).to(device)
    update = DriftUpdate(drift, scales, 0.01, rate_bytes(0.03, device), 1.25)
    return SimpleNamespace(blocks=blocks, shared=tensors, local=local, update=update, own=buffers)


def blank_rows(replicas, share, device, bits=2):
    """As in a payload, where each row has a header. Returns the rows and their records."""
    length = HEADER_BYTES + share * wire.record_size(bits)
    rows = torch.zeros(replicas, length, dtype=torch.uint8, device=device)
    return rows, records_in(rows, bits)


def run_round(kernels, device, rule, sizes, replicas, seed, types):
    """Every kernel in turn. Returns what must agree to the bit, and what only nearly."""
    replica = make_replica(sizes, seed, device, types, bool(rule.outer_momentum))
    blocks, shared, local = replica.blocks, replica.shared, replica.local
    share = blocks.count // replicas
    order = torch.randperm(blocks.count, generator=torch.Generator().manual_seed(seed))
    drawn = order[: share * replicas].sort().values.to(device)
    (rows, sent), checksum = blank_rows(replicas, share, device, rule.bits), drawn[-1:] - 2**40
    is_edited = torch.zeros(1, dtype=torch.bool, device=device)
    kernels.encode(
        blocks, drawn, shared.weights, local, sent, Header(rows, checksum, -300, is_edited)
    )

    # The rows of `sent` are valid records, so they can stand in for the peers' too.
    before, reduced = [buffer.clone() for buffer in replica.own], torch.zeros_like(sent[0])
    kernels.reduce(blocks, drawn[-share:], sent, reduced, rule)
    assert all(map(torch.equal, before, replica.own)), "no weight has moved yet"
    both = torch.stack([sent.flip(0), sent.flip(1)])
    landings = [
        Landing(drawn, Mean(both[:1]), sent, sent, replicas - 1),  # the owners' means
        Landing(drawn, Mean(both, (0.75, 0.3)), sent),  # records that two replicas have swapped
        Landing(drawn, Mean(both[1:])),  # a round that this replica had no part in
    ]
    for landing in landings:
        kernels.land(blocks, shared, rule, landing, local, replica.update)
    kernels.land(blocks, shared, rule, landings[-1])  # at a hub
    landed = [local.read(index).clone() for index in range(len(sizes))]
    zeros = [view == 0 for view in local.views]
    kernels.show(blocks, drawn, shared.weights, Mean(both, (0.5, 0.5)), local)
    shown = [view.clone() for view in local.views]
    drift = replica.update.drift.clone()
    gradients = [None if index == 2 else view for index, view in enumerate(local.views)]
    kernels.correct(blocks, torch.arange(blocks.size, device=device).bfloat16(), gradients)
    assert all((buffer[[0, -1]] == GUARD).all() for buffer in replica.own)
    return [rows, reduced, *shared, *zeros], [landed, drift, shown, list(local.views)]


def check_codec(kernels, device, rule, sizes=AWKWARD_SIZES, replicas=3, seed=0, types=FP32):
    ours, oracle = (
        run_round(*each, rule, sizes, replicas, seed, types)
        for each in ((kernels, device), (reference, "cpu"))
    )
    torch.testing.assert_close(ours[0], oracle[0], rtol=0, atol=0, check_device=False)
    close = partial(
        torch.testing.assert_close, check_device=False, equal_nan=True
    )  # fp16 overflows
    close(ours[1][0], oracle[1][0], rtol=1e-5, atol=0)
    # A drift is rounded to bf16 twice, and its gain is not the same to the bit.
    close(ours[1][1], oracle[1][1], rtol=2**-6, atol=0)
    close(ours[1][2:], oracle[1][2:])


def check_headers(kernels, device):
    """Every row tells of inf and NaN, which never reach x; and of an edit, which is withheld."""
    own = torch.ones(4 * BLOCK, device=device)
    own[5], own[70] = torch.inf, torch.nan
    blocks, local = Blocks([len(own)], own.device), LocalWeights([own])
    shared, drawn = SharedTensors.zeros(blocks, True), torch.arange(4, device=device)
    for is_edited in True, False:
        (rows, sent), flag = blank_rows(2, 2, device), torch.tensor([is_edited], device=device)
        kernels.encode(
            blocks, drawn, shared.weights, local, sent, Header(rows, drawn[3:], -7, flag)
        )
        headers = [fields_of(row) for row in rows[:, :HEADER_BYTES].tolist()]
        assert headers == [(3, -7, Status.NON_FINITE | EDITED * is_edited)] * 2
        assert sent.any() != is_edited
    assert sent[..., 0].tolist() == [[wire.NON_FINITE] * 2, [wire.UNIT] * 2]
    kernels.land(blocks, shared, RULES["momentum"], Landing(drawn, Mean(sent[None]), sent), local)
    assert not shared.velocity[: 2 * BLOCK].any()
    assert not shared.weights[: 2 * BLOCK].any()


def check_rounding(kernels, device):
    """Half-precision weights that land on a tie, on inf and on NaN are stored as torch would."""
    for dtype, digits in (torch.bfloat16, 8), (torch.float16, 11):
        wanted = torch.tensor([1 + 2.0**-digits, 1 + 3 * 2.0**-digits, torch.inf, torch.nan, 0.3])
        blocks = Blocks([5], torch.empty(0, device=device).device)
        local = LocalWeights([torch.ones(5, dtype=dtype, device=device)])
        local.remainders[0].values.copy_(wanted - 1)
        nothing = Mean(blank_rows(1, 1, device)[1][None])
        landing = Landing(torch.arange(1, device=device), nothing)
        kernels.land(blocks, SharedTensors.zeros(blocks, False), RULES["plain"], landing, local)
        stored = local.views[0].cpu()
        torch.testing.assert_close(stored, wanted.to(dtype), rtol=0, atol=0, equal_nan=True)
        torch.testing.assert_close(local.read(0)[[0, 1, 4]].cpu(), wanted[[0, 1, 4]])


def check_checksums(sum_spans, device):
    """They follow each value, its sign and its place, past the end of any span."""
    generator = torch.Generator().manual_seed(0)
    kinds = [(2**14 + 9, torch.float32), (9000, torch.bfloat16), (7, torch.float16)]
    tensors = [torch.randn(size, generator=generator).to(device, dtype) for size, dtype in kinds]
    whole, sample, seen = Spans(tensors), Spans(tensors, is_sample=True), []
    whole._kernel = sample._kernel = sum_spans
    for change in torch.clone, torch.neg, torch.zeros_like:
        for tensor in tensors:
            tensor[-2:] = change(tensor[-2:])
        seen.append(whole.totals().cpu())
        assert torch.equal(seen[-1], checksums([tensor.cpu() for tensor in tensors]))
    for tensor in tensors:
        tensor[:2] = tensor[:2].flip(0)
    assert len(torch.cat([*seen, whole.totals().cpu()]).unique()) == 12

    sample.remember()
    sample.flag_changes(flags := torch.zeros(4, dtype=torch.bool, device=device))
    assert not flags.any()
    tensors[1][::2] *= 2
    sample.flag_changes(flags)
    assert flags.tolist() == [False, True, False, True]


def check_sampler(kernels, device, blocks=1500, count=60, steps=100, options=None, seed=0):
    ours, oracle = (
        Posterior(blocks, torch.device(place)).configure(count, options or GsbpOptions())
        for place in (device, "cpu")
    )
    generator = torch.Generator().manual_seed(seed)
    scales = torch.randint(100, 200, (2, blocks), generator=generator, dtype=torch.uint8)
    scales[:, ::5] = wire.ZERO
    for step in range(steps):
        if step == steps // 2:
            ours.age[::3] = oracle.age[::3] = IN_FLIGHT
        drawn = kernels.draw(ours, count, step_salt(seed, step))
        expected = reference.draw(oracle, count, step_salt(seed, step))
        torch.testing.assert_close(drawn, expected, rtol=0, atol=0, check_device=False)
        assert torch.equal(ours.age.cpu(), oracle.age), f"step {step}"
        assert step < steps // 2 or (expected.blocks % 3).all(), "no block in flight is drawn"
        shape = 1 + step % 2, 2, count // 2, wire.record_size(1 + step // 2 % 2)
        terms = torch.zeros(shape, dtype=torch.uint8)
        terms[..., 0] = scales[: len(terms), expected.blocks].view(shape[:3])
        rate = rate_bytes(2 ** (step / 16 - 5), torch.device("cpu"))
        kernels.learn(ours, drawn, terms.to(device), rate.to(device))
        reference.learn(oracle, expected, terms, rate)
        assert torch.equal(ours.energy.cpu(), oracle.energy)
        assert torch.equal(ours.age.cpu(), oracle.age)


def check_all(kernels, sum_spans, device, steps=100):
    for replicas, rule in enumerate(RULES.values(), start=1):
        types = FP32 if replicas % 2 else ALL_TYPES
        check_codec(kernels, device, rule, replicas=replicas, seed=replicas, types=types)
    check_headers(kernels, device)
    check_rounding(kernels, device)
    check_checksums(sum_spans, device)
    for options in GsbpOptions(), GsbpOptions(temperature=0, prior=False):
        check_sampler(kernels, device, 2500, steps=steps, options=options)
