"""The kernels of `reference`, fused for GPUs with Triton. None of them waits for the device."""

# Triton reads annotations as its own types, so the kernels' arguments have none.
# mypy: allow-untyped-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from gsbp_ray.compression.gsbp.kernels import blocks as layout
from gsbp_ray.compression.gsbp.kernels import posterior as p
from gsbp_ray.compression.gsbp.kernels import reference, wire
from gsbp_ray.compression.gsbp.kernels.blocks import Blocks, Momentum
from gsbp_ray.compression.gsbp.kernels.posterior import Posterior
from gsbp_ray.compression.gsbp.update_rule import UpdateRule
from gsbp_ray.compression.replica.triton_launch import launch

# A kernel sees only the globals that are marked as constant.
ROWS = tl.constexpr(16)  # blocks for each program of the codec
SPAN = tl.constexpr(1024)  # blocks for each program of the sampler
BLOCK, ONE_BIT_LEVEL = tl.constexpr(wire.BLOCK), tl.constexpr(wire.ONE_BIT_LEVEL)
SIGNS_AT, LARGE_AT = tl.constexpr(wire.SIGNS_AT), tl.constexpr(wire.LARGE_AT)
LARGEST, NON_FINITE = tl.constexpr(wire.LARGEST), tl.constexpr(wire.NON_FINITE)
EXPONENT_OFFSET, TINY = tl.constexpr(wire.EXPONENT_OFFSET), tl.constexpr(wire.TINY)
CUT_LEVELS = tl.constexpr(wire.CUT_LEVELS)
FIRST_MANTISSA = tl.constexpr(wire.FIRST_MANTISSA)
SECOND_MANTISSA = tl.constexpr(wire.SECOND_MANTISSA)
SHARED_ADDRESS = tl.constexpr(layout.SHARED_ADDRESS)
LOCAL_ADDRESS = tl.constexpr(layout.LOCAL_ADDRESS)
FIRST_BLOCK, SIZE = tl.constexpr(layout.FIRST_BLOCK), tl.constexpr(layout.SIZE)
MIX_1, MIX_2, LOW_32 = tl.constexpr(p.MIX_1), tl.constexpr(p.MIX_2), tl.constexpr(p.LOW_32)
NOISE_BITS, NO_ENERGY = tl.constexpr(p.NOISE_BITS), tl.constexpr(p.NO_ENERGY)
KEPT, LEARNED = tl.constexpr(p.KEPT), tl.constexpr(p.LEARNED)


def draw(posterior: Posterior, count: int, salt: int) -> Tensor:
    tables, age = posterior.tables, posterior.age
    keys = torch.empty(len(age), dtype=torch.int64, device=age.device)
    state = posterior.energy, age, keys, len(age), reference.likelihood_origin(posterior)
    lookups = tables.likelihood, len(tables.likelihood), tables.prior, len(tables.prior)
    limits = posterior.overdue_age, posterior.overdue_key
    _launch(_keys, len(age), SPAN, *state, *lookups, tables.noise, *limits, salt)
    return keys.topk(count, sorted=False).indices.sort().values


def learn(posterior: Posterior, drawn: Tensor, records: Tensor, rate: Tensor) -> None:
    tables = posterior.tables
    state = posterior.energy, posterior.age, drawn, len(drawn), *_rows(records), rate
    lookups = tables.log_age, len(tables.log_age), tables.log_add, len(tables.log_add)
    _launch(_learn, len(drawn), SPAN, *state, *lookups, tables.scale_energy)


def encode(blocks: Blocks, drawn: Tensor, records: Tensor) -> None:
    _launch(_encode, len(drawn), ROWS, *_places(blocks, drawn), *_rows(records))


def reduce(
    blocks: Blocks, owned: Tensor, received: Tensor, reduced: Tensor, rule: UpdateRule
) -> None:
    _launch(_reduce, len(owned), ROWS, *_places(blocks, owned), *_owned(received, reduced, rule))


def feed_back(
    blocks: Blocks, owned: Tensor, received: Tensor, reduced: Tensor, rule: UpdateRule
) -> None:
    arguments = *_places(blocks, owned), *_owned(received, reduced, rule), rule.overshoot
    _launch(_feed_back, len(owned), ROWS, *arguments)


def apply(
    blocks: Blocks, drawn: Tensor, sent: Tensor, terms: Tensor, outer: Momentum, rule: UpdateRule
) -> None:
    payloads = *_rows(sent), terms, len(terms), *terms.stride()[:2], *outer, rule.outer_momentum
    gains = rule.overshoot, rule.shared_gain, rule.restart_margin, rule.cooldown
    _launch(_apply, len(drawn), ROWS, *_places(blocks, drawn), *payloads, *gains)


def _owned(received: Tensor, reduced: Tensor, rule: UpdateRule) -> tuple[Any, ...]:
    replicas, _, size = received.shape
    return received, received.stride(0), replicas, size, reduced, rule.shared_gain, rule.stride


def _places(blocks: Blocks, chosen: Tensor) -> tuple[Any, ...]:
    return blocks.table, blocks.tensor_of, chosen, len(chosen), wire.step_table(chosen.device)


def _rows(records: Tensor) -> tuple[Any, ...]:
    return records, records.stride(0), *records.shape[1:]


def _launch(kernel: Any, items: int, per_program: Any, *arguments: Any) -> None:
    launch(kernel, triton.cdiv(items, per_program.value), *arguments)


@triton.jit
def _look_up(table, length, index):
    return tl.load(table + tl.minimum(tl.maximum(index, 0), length - 1))


# Triton would compile again for each kind of salt: odd, a multiple of 16, and so on.
@triton.jit(do_not_specialize=["salt"])
def _keys(
    energy, age, keys, blocks, origin, likelihood, likelihoods, prior, ages, noise,
    overdue_age, overdue_key, salt,
):  # fmt: skip
    block = tl.program_id(0).to(tl.int64) * SPAN + tl.arange(0, SPAN)
    live = block < blocks
    waited = tl.load(age + block, live, 0) + 1
    tl.store(age + block, waited, live)
    mixed = (block + salt) * MIX_1 & LOW_32
    mixed = (mixed ^ mixed >> 15) * MIX_2 & LOW_32
    key = _look_up(likelihood, likelihoods, tl.load(origin) + tl.load(energy + block, live, 0))
    key += _look_up(prior, ages, waited) + tl.load(noise + (mixed >> 32 - NOISE_BITS))
    key = tl.where(waited >= overdue_age, overdue_key + tl.minimum(waited, ages - 1), key)
    key = tl.where(waited > 0, key, 0)
    tl.store(keys + block, key.to(tl.int64) * blocks - block, live)


@triton.jit
def _learn(
    energy, age, drawn, count, records, stride, share, size: tl.constexpr, rate,
    log_age, ages, log_add, distances, scale_energy,
):  # fmt: skip
    position = tl.program_id(0) * SPAN + tl.arange(0, SPAN)
    live = position < count
    block = tl.load(drawn + position, live, 0)
    scale = tl.load(_record(records, stride, share, size, position), live, 0).to(tl.int32)
    kept = tl.load(energy + block, live, 0).to(tl.int32) + KEPT
    learned = tl.load(scale_energy + scale) + LEARNED - tl.load(rate)
    learned -= _look_up(log_age, ages, tl.load(age + block, live, 0))
    combined = tl.maximum(kept, learned) + _look_up(log_add, distances, tl.abs(kept - learned))
    tl.store(energy + block, tl.maximum(combined, NO_ENERGY).to(tl.int16), live)
    tl.debug_barrier()  # every age has been read
    tl.store(age + block, 0, live)


@triton.jit
def _record(records, stride, share, size, position):
    return records + (position // share).to(tl.int64) * stride + position % share * size


@triton.jit
def _locate(table, tensor_of, chosen, count):
    """For this program's blocks: pointers into x and w, which lanes exist, and how many."""
    position = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live = position < count
    block = tl.load(chosen + position, live, 0)
    row = table + 4 * tl.load(tensor_of + block)
    start = (block - tl.load(row + FIRST_BLOCK)) * BLOCK
    length = tl.minimum(tl.load(row + SIZE) - start, BLOCK)
    lane = tl.arange(0, BLOCK)[None, :]
    x = tl.load(row + SHARED_ADDRESS).to(tl.pointer_type(tl.float32)) + start
    w = tl.load(row + LOCAL_ADDRESS).to(tl.pointer_type(tl.float32)) + start
    inside = live[:, None] & (lane < length[:, None])
    return position, live, x[:, None] + lane, w[:, None] + lane, inside, length


@triton.jit
def _store_bits(at, live, bits):
    eight = tl.arange(0, 8)
    packed = tl.sum(tl.reshape(bits.to(tl.int32), (ROWS, 8, 8)) << eight[None, None, :], 2)
    tl.store(at[:, None] + eight[None, :], packed.to(tl.uint8), live[:, None])


@triton.jit
def _load_bits(at, live):
    lane = tl.arange(0, BLOCK)[None, :]
    return (tl.load(at[:, None] + lane // 8, live[:, None], 0).to(tl.int32) >> lane % 8 & 1) != 0


@triton.jit
def _write(record, size: tl.constexpr, live, values, length, steps):
    bits = (tl.sum(values * values, 1) / length.to(tl.float32)).to(tl.int32, bitcast=True)
    exponent, mantissa = bits >> 23 & 0xFF, bits & 0x7FFFFF
    scale = 2 * exponent + EXPONENT_OFFSET + (mantissa >= FIRST_MANTISSA).to(tl.int32)
    scale += (mantissa >= SECOND_MANTISSA).to(tl.int32)
    scale = tl.where(exponent == 0xFF, NON_FINITE, tl.minimum(tl.maximum(scale, 0), LARGEST))
    tl.store(record, scale.to(tl.uint8), live)
    _store_bits(record + SIGNS_AT, live, values < 0)
    if size > LARGE_AT:
        _store_bits(record + LARGE_AT, live, tl.abs(values) > tl.load(steps + scale)[:, None])


@triton.jit
def _read(record, size: tl.constexpr, live, steps):
    step = tl.load(steps + tl.load(record, live, 0).to(tl.int32))[:, None]
    signed = tl.where(_load_bits(record + SIGNS_AT, live), -step, step)
    if size > LARGE_AT:
        values = tl.where(_load_bits(record + LARGE_AT, live), 1.5 * signed, 0.5 * signed)
    else:
        values = ONE_BIT_LEVEL * signed
    return values


@triton.jit
def _total(
    record, stride, replicas: tl.constexpr, size: tl.constexpr, live, inside, steps,
    shared_gain, least_cut,
):  # fmt: skip
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    squares = tl.zeros((ROWS, BLOCK), tl.float32)
    for _replica in range(replicas):
        code = tl.where(inside, _read(record, size, live, steps), 0.0)
        total += code
        squares += code * code
        record += stride
    allowed = replicas * tl.sum(squares, 1) / (shared_gain * shared_gain)
    cut = tl.sqrt(allowed / tl.maximum(tl.sum(total * total, 1), TINY))
    cut = tl.floor(cut * CUT_LEVELS) / CUT_LEVELS
    return total * tl.minimum(tl.maximum(cut, least_cut), 1.0)[:, None]


@triton.jit
def _encode(table, tensor_of, drawn, count, steps, records, stride, share, size: tl.constexpr):
    position, live, x, w, inside, length = _locate(table, tensor_of, drawn, count)
    residual = tl.load(x, inside, 0.0) - tl.load(w, inside, 0.0)
    _write(_record(records, stride, share, size, position), size, live, residual, length, steps)


@triton.jit
def _reduce(
    table, tensor_of, owned, count, steps, received, stride, replicas: tl.constexpr,
    size: tl.constexpr, reduced, shared_gain, least_cut,
):  # fmt: skip
    position, live, _, _, inside, length = _locate(table, tensor_of, owned, count)
    record = received + position * size
    total = _total(record, stride, replicas, size, live, inside, steps, shared_gain, least_cut)
    _write(reduced + position * size, size, live, total * (1.0 / replicas), length, steps)


@triton.jit
def _feed_back(
    table, tensor_of, owned, count, steps, received, stride, replicas: tl.constexpr,
    size: tl.constexpr, reduced, shared_gain, least_cut, overshoot,
):  # fmt: skip
    position, live, _, w, inside, _ = _locate(table, tensor_of, owned, count)
    record = received + position * size
    total = _total(record, stride, replicas, size, live, inside, steps, shared_gain, least_cut)
    r = _read(reduced + position * size, size, live, steps)
    tl.store(w, tl.load(w, inside, 0.0) - overshoot * (total - r * replicas), inside)


@triton.jit
def _sign(values):
    return (values > 0).to(tl.int32) - (values < 0).to(tl.int32)


@triton.jit
def _apply(
    table, tensor_of, drawn, count, steps, sent, stride, share, size: tl.constexpr,
    means, terms: tl.constexpr, term_stride, mean_stride, velocity, cooldown, momentum,
    overshoot, shared_gain, margin, full_cooldown,
):  # fmt: skip
    position, live, x, w, inside, _ = _locate(table, tensor_of, drawn, count)
    record = _record(means, mean_stride, share, size, position)
    mean = _read(record, size, live, steps)
    if terms == 2:
        mean = (mean + _read(record + term_stride, size, live, steps)) * 0.5
    block, has_momentum = tl.load(drawn + position, live, 0), tl.where(live, momentum, 0.0) > 0
    at = velocity + block[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]
    u = tl.load(at, has_momentum[:, None], 0.0)
    left = tl.maximum(tl.load(cooldown + block, has_momentum, 0).to(tl.int32) - 1, 0)
    agreement = tl.sum(tl.where(inside, _sign(u + 2 * mean) * _sign(u), 0), 1)
    left = tl.where(agreement <= -margin, full_cooldown, left)
    tl.debug_barrier()  # every cooldown has been read
    tl.store(cooldown + block, left.to(tl.int8), has_momentum)
    is_plain = (left > 0)[:, None]
    move, kept = tl.where(is_plain, 1.0, shared_gain) * mean, tl.where(is_plain, 0.0, momentum)
    u = kept * u + move
    tl.store(at, u, has_momentum[:, None])
    move += kept * u
    q = _read(_record(sent, stride, share, size, position), size, live, steps)
    q *= tl.where(is_plain, 1.0, overshoot)
    tl.store(x, tl.load(x, inside, 0.0) - move, inside)
    tl.store(w, tl.load(w, inside, 0.0) + (q - move), inside)
