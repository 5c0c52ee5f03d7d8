"""The kernels of `reference`, fused for GPUs with Triton. None of them waits for the device."""

# Triton reads annotations as its own types, so the kernels' arguments have none.
# mypy: allow-untyped-defs

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from gsbp_ray.compression import blocks as b
from gsbp_ray.compression.blocks import Blocks
from gsbp_ray.compression.checks import status
from gsbp_ray.compression.gsbp.kernels import arguments as a
from gsbp_ray.compression.gsbp.kernels import posterior, wire
from gsbp_ray.compression.gsbp.kernels.cuda_sampler import draw, learn, load_log_rate, record_at
from gsbp_ray.compression.gsbp.update_rule import UpdateRule
from gsbp_ray.compression.replica import local_weights as w
from gsbp_ray.compression.replica.local_weights import LocalWeights
from gsbp_ray.compression.replica.parameters import to_device
from gsbp_ray.compression.replica.triton_launch import launch

__all__ = ["correct", "draw", "encode", "land", "learn", "reduce", "show"]

# A kernel sees only the globals that are marked as constant.
_constant = tl.constexpr
ROWS, BLOCK = _constant(16), _constant(b.BLOCK)  # a program has so many blocks
FIRST_BLOCK, WIDTH, OFFSET = map(_constant, (b.FIRST_BLOCK, b.WIDTH, b.OFFSET))
BLOCKS_COLUMNS, LOCAL_COLUMNS = _constant(b.COLUMNS), _constant(w.COLUMNS)
ADDRESS, TYPE, KEEPS_ZEROS = map(_constant, (w.ADDRESS, w.TYPE, w.KEEPS_ZEROS))
REMAINDER_ADDRESS, REMAINDER_START = _constant(w.REMAINDER_ADDRESS), _constant(w.REMAINDER_START)
REMAINDER_STOP, FP32, BF16, FP16 = map(_constant, (w.REMAINDER_STOP, w.FP32, w.BF16, w.FP16))
SIGNS_AT, LARGE_AT, ONE_BIT_LEVEL = map(
    _constant, (wire.SIGNS_AT, wire.LARGE_AT, wire.ONE_BIT_LEVEL)
)
LARGEST, NON_FINITE, TINY = map(_constant, (wire.LARGEST, wire.NON_FINITE, wire.TINY))
EXPONENT_OFFSET, CUT_LEVELS = _constant(wire.EXPONENT_OFFSET), _constant(wire.CUT_LEVELS)
FIRST_MANTISSA, SECOND_MANTISSA = _constant(wire.FIRST_MANTISSA), _constant(wire.SECOND_MANTISSA)
CHECKSUM, RATE, STATUS = map(_constant, (status.CHECKSUM, status.RATE, status.STATUS))
HAS_DIVERGED, OCTAVE = _constant(int(status.Status.NON_FINITE)), _constant(posterior.OCTAVE)
CHECKSUM_BITS, CHECKSUM_LIMIT = _constant(a.CHECKSUM_BITS), _constant(a.CHECKSUM_LIMIT)
KEPT_DRIFT = _constant(1 - a.DRIFT_DECAY)
HAS_FP32, HAS_BF16, HAS_FP16 = (_constant(1 << kind) for kind in (w.FP32, w.BF16, w.FP16))
# Triton would compile a kernel anew for some values of these, as a plan changes in mid-run.
_OF_A_MEAN = "count", "stride", "share", "apart"


def encode(
    blocks: Blocks,
    drawn: Tensor,
    shared: Tensor,
    local: LocalWeights,
    records: Tensor,
    header: a.Header | None = None,
) -> None:
    arguments = shared, *_local(local), *_rows(records), *(header or (None, None, 0, None))
    _launch(_encode, blocks, drawn, *arguments)


def reduce(
    blocks: Blocks, owned: Tensor, received: Tensor, reduced: Tensor, rule: UpdateRule
) -> None:
    arguments = *_received(received), received.shape[-1], reduced, rule.shared_gain, rule.stride
    _launch(_reduce, blocks, owned, *arguments)


def land(
    blocks: Blocks,
    shared: a.SharedTensors,
    rule: UpdateRule,
    landing: a.Landing,
    local: LocalWeights | None = None,
    update: a.DriftUpdate | None = None,
) -> None:
    sent = landing.sent
    own = sent, 0 if sent is None else sent.stride(0), *_received(landing.received), landing.owner
    outer = (shared.velocity, shared.cooldown) if rule.outer_momentum else (None, None)
    of_momentum = rule.outer_momentum, rule.direct_gain, rule.momentum_share
    gains = *of_momentum, rule.overshoot, rule.shared_gain, rule.stride
    learning = update if update and sent is not None else (None, None, 0.0, None, 1.0)
    arguments = *_mean(landing.mean), *own, shared.weights, *outer, *_local(local), *gains
    _launch(_land, blocks, landing.drawn, *arguments, rule.restart_margin, rule.cooldown, *learning)


def show(blocks: Blocks, drawn: Tensor, shared: Tensor, mean: a.Mean, local: LocalWeights) -> None:
    _launch(_show, blocks, drawn, *_mean(mean), shared, *_local(local))


def correct(blocks: Blocks, drift: Tensor, gradients: Sequence[Tensor | None]) -> None:
    table, types = _table_of_gradients(w.rows_of_gradients(gradients), drift.device)
    programs = triton.cdiv(blocks.count, ROWS.value)
    launch(_correct, programs, blocks.table, blocks.tensor_of, blocks.count, drift, table, types)


@lru_cache(maxsize=8)  # the allocator tends to give the gradients the same addresses again
def _table_of_gradients(rows: tuple[Any, ...], device: torch.device) -> tuple[Tensor, int]:
    types = {row[w.TYPE] for row in rows}
    return to_device(torch.tensor(rows, device="cpu"), device), sum(1 << kind for kind in types)


def _launch(kernel: Any, blocks: Blocks, chosen: Tensor, *arguments: Any) -> None:
    places = blocks.table, blocks.tensor_of, chosen, chosen.numel(), wire.step_table(chosen.device)
    launch(kernel, triton.cdiv(chosen.numel(), ROWS.value), *places, *arguments)


def _local(local: LocalWeights | None) -> tuple[Any, ...]:
    """Its table, a bit for each of its types, and whether it has remainders."""
    if not local:
        return None, 0, False
    return local.table, sum(1 << kind for kind in local.types), bool(local.remainders)


def _rows(records: Tensor) -> tuple[Any, ...]:
    return records, records.stride(-3), *records.shape[-2:]


def _received(received: Tensor | None) -> tuple[Any, ...]:
    return (None, 0, 0) if received is None else (received, received.stride(0), len(received))


def _mean(mean: a.Mean) -> tuple[Any, ...]:
    terms, shares = mean
    return *_rows(terms), len(shares), terms.stride(0), float(shares[0]), float(shares[-1])


@triton.jit
def _positions(count):
    position = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    return position, position < count


@triton.jit
def _locate(table, tensor_of, block, live):
    """For each block: its tensor, its values' places in that and in the model, and which exist."""
    tensor = tl.load(tensor_of + block, live, 0)
    row = table + BLOCKS_COLUMNS * tensor
    # In 32 bits, since a GPU divides 64 slowly.
    own, width = (block - tl.load(row + FIRST_BLOCK)).to(tl.int32), tl.load(row + WIDTH)
    in_a_row = ((width + BLOCK - 1) // BLOCK).to(tl.int32)
    in_row = (own % in_a_row).to(tl.int64) * BLOCK
    start, length = own // in_a_row * width + in_row, tl.minimum(width - in_row, BLOCK)
    lane = tl.arange(0, BLOCK)[None, :]
    place, inside = start[:, None] + lane, live[:, None] & (lane < length[:, None])
    return tensor, place, tl.load(row + OFFSET)[:, None] + place, inside, length


@triton.jit
def _bf16_bits(values):
    """Those of the nearest bf16. Triton's interpreter would cut off, and not round."""
    bits = values.to(tl.int32, bitcast=True)
    return tl.where(values == values, bits + 0x7FFF + (bits >> 16 & 1) >> 16, 0x7FC0).to(tl.int16)


@triton.jit
def _widened(bits):
    return (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def _as_bits(bf16):
    return bf16.to(tl.pointer_type(tl.int16))


@triton.jit
def _load_values(row, types: tl.constexpr, place, inside):
    """Of the tensors whose addresses and types are in these rows of a table."""
    address, kind = tl.load(row + ADDRESS), tl.load(row + TYPE)[:, None]
    values = tl.zeros((ROWS, BLOCK), tl.float32)
    if HAS_FP32 & types:
        at = address.to(tl.pointer_type(tl.float32))[:, None] + place
        values = tl.load(at, inside & (kind == FP32), 0.0)
    if HAS_BF16 & types:
        bits = tl.load(_as_bits(address)[:, None] + place, inside & (kind == BF16), 0)
        values = tl.where(kind == BF16, _widened(bits), values)
    if HAS_FP16 & types:
        halves = address.to(tl.pointer_type(tl.float16))[:, None] + place
        loaded = tl.load(halves, inside & (kind == FP16), 0.0).to(tl.float32)
        values = tl.where(kind == FP16, loaded, values)
    return values


@triton.jit
def _store_values(row, types: tl.constexpr, place, inside, values):
    """Returns them as they are stored."""
    address, kind = tl.load(row + ADDRESS), tl.load(row + TYPE)[:, None]
    stored = values
    if HAS_FP32 & types:
        at = address.to(tl.pointer_type(tl.float32))[:, None] + place
        tl.store(at, values, inside & (kind == FP32))
    if HAS_BF16 & types:
        bits = _bf16_bits(values)
        tl.store(_as_bits(address)[:, None] + place, bits, inside & (kind == BF16))
        stored = tl.where(kind == BF16, _widened(bits), stored)
    if HAS_FP16 & types:
        halves = address.to(tl.pointer_type(tl.float16))[:, None] + place
        tl.store(halves, values.to(tl.float16), inside & (kind == FP16))
        stored = tl.where(kind == FP16, values.to(tl.float16).to(tl.float32), stored)
    return stored


@triton.jit
def _remainders(row, place, inside):
    """Their addresses, and which values have one."""
    at = tl.load(row + REMAINDER_ADDRESS).to(tl.pointer_type(tl.float32))[:, None] + place
    start, stop = tl.load(row + REMAINDER_START)[:, None], tl.load(row + REMAINDER_STOP)[:, None]
    return at, inside & (start <= place) & (place < stop)


@triton.jit
def _load_local(row, types: tl.constexpr, has_remainders: tl.constexpr, place, inside):
    """The weights, and which of them are kept zeros."""
    weights = _load_values(row, types, place, inside)
    kept = tl.zeros((ROWS, BLOCK), tl.int32) != 0  # Triton 3.2's interpreter cannot make an int1
    if has_remainders:
        at, has_remainder = _remainders(row, place, inside)
        keeps = (tl.load(row + KEEPS_ZEROS) != 0) & (tl.sum((weights != 0).to(tl.int32), 1) > 0)
        kept = has_remainder & keeps[:, None] & (weights == 0)
        weights += tl.load(at, has_remainder, 0.0)
    return weights, kept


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
def _scale(values, length):
    bits = (tl.sum(values * values, 1) / length.to(tl.float32)).to(tl.int32, bitcast=True)
    exponent, mantissa = bits >> 23 & 0xFF, bits & 0x7FFFFF
    scale = 2 * exponent + EXPONENT_OFFSET + (mantissa >= FIRST_MANTISSA).to(tl.int32)
    scale += (mantissa >= SECOND_MANTISSA).to(tl.int32)
    return tl.where(exponent == 0xFF, NON_FINITE, tl.minimum(tl.maximum(scale, 0), LARGEST))


@triton.jit
def _write(record, size: tl.constexpr, live, values, scale, steps):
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
def _read_mean(record, size: tl.constexpr, terms: tl.constexpr, apart, first, second, live, steps):
    mean = first * _read(record, size, live, steps)
    if terms == 2:
        mean += second * _read(record + apart, size, live, steps)
    return mean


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
    return total, tl.minimum(tl.maximum(cut, least_cut), 1.0)[:, None]


@triton.jit
def _sign(values):
    return (values > 0).to(tl.int32) - (values < 0).to(tl.int32)


@triton.jit
def _store_field(header, field: tl.constexpr, value, live):
    """As two bytes, since a header may lie at an odd address."""
    tl.store(header + 2 * field, (value & 0xFF).to(tl.uint8), live)
    tl.store(header + 2 * field + 1, (value >> 8 & 0xFF).to(tl.uint8), live)


@triton.jit(do_not_specialize=["count", "stride", "share", "rate"])
def _encode(
    table, tensor_of, drawn, count, steps, shared,
    local, types: tl.constexpr, has_remainders: tl.constexpr,
    records, stride, share, size: tl.constexpr, headers, checksum, rate, is_edited,
):  # fmt: skip
    position, live = _positions(count)
    block = tl.load(drawn + position, live, 0)
    tensor, place, offset, inside, length = _locate(table, tensor_of, block, live)
    weights, _ = _load_local(local + LOCAL_COLUMNS * tensor, types, has_remainders, place, inside)
    residual = tl.load(shared + offset, inside, 0.0) - weights
    scale = _scale(residual, length)
    if headers is not None:
        # Each row's first block writes that row's header.
        header, is_first = (
            headers + (position // share).to(tl.int64) * stride,
            position % share == 0,
        )
        draw_field = (tl.load(checksum) & CHECKSUM_BITS) % CHECKSUM_LIMIT
        _store_field(header, CHECKSUM, draw_field, live & is_first)
        _store_field(header, RATE, rate, live & is_first)
        if tl.max(tl.where(live, scale, 0)) == NON_FINITE:
            row = count * 0
            while row * share < count:
                tl.store(headers + row.to(tl.int64) * stride + 2 * STATUS, HAS_DIVERGED)
                row += 1
        if is_edited is not None:
            withholds = tl.load(is_edited) != 0
            tl.store(header + 2 * STATUS + 1, 1, live & is_first & withholds)
            live &= withholds == 0
    _write(record_at(records, stride, share, size, position), size, live, residual, scale, steps)


@triton.jit(do_not_specialize=["count", "stride"])
def _reduce(
    table, tensor_of, owned, count, steps, received, stride, replicas: tl.constexpr,
    size: tl.constexpr, reduced, shared_gain, least_cut,
):  # fmt: skip
    position, live = _positions(count)
    _, _, _, inside, length = _locate(table, tensor_of, tl.load(owned + position, live, 0), live)
    record = received + position * size
    total, cut = _total(record, stride, replicas, size, live, inside, steps, shared_gain, least_cut)
    mean = total * cut * (1.0 / replicas)
    _write(reduced + position * size, size, live, mean, _scale(mean, length), steps)


@triton.jit(do_not_specialize=[*_OF_A_MEAN, "sent_stride", "received_stride", "owner"])
def _land(
    table, tensor_of, drawn, count, steps,
    means, stride, share, size: tl.constexpr, terms: tl.constexpr, apart, first, second,
    sent, sent_stride, received, received_stride, replicas: tl.constexpr, owner,
    shared, velocity, cooldown, local, types: tl.constexpr, has_remainders: tl.constexpr,
    momentum, direct_gain, momentum_share, overshoot, shared_gain, least_cut, margin, full_cooldown,
    drift, scales, drift_gain, rate, own_weight,
):  # fmt: skip
    position, live = _positions(count)
    block = tl.load(drawn + position, live, 0)
    tensor, place, offset, inside, _ = _locate(table, tensor_of, block, live)
    record = record_at(means, stride, share, size, position)
    mean = tl.where(inside, _read_mean(record, size, terms, apart, first, second, live, steps), 0.0)
    move, own_gain = shared_gain * mean, tl.full((ROWS, 1), overshoot, tl.float32)
    if velocity is not None:
        u = _widened(tl.load(_as_bits(velocity) + offset, inside, 0))
        left = tl.maximum(tl.load(cooldown + block, live, 0).to(tl.int32) - 1, 0)
        agreement = tl.sum(_sign(u + 2 * mean) * _sign(u), 1)
        left = tl.where(agreement <= -margin, full_cooldown, left)
        tl.debug_barrier()  # every cooldown has been read
        tl.store(cooldown + block, left.to(tl.int8), live)
        is_plain = (left > 0)[:, None]
        move, own_gain = tl.where(is_plain, mean, move), tl.where(is_plain, 1.0, own_gain)
        u = tl.where(is_plain, 0.0, momentum) * u + move
        tl.store(_as_bits(velocity) + offset, _bf16_bits(u), inside)
        move = tl.where(is_plain, move, direct_gain * move + momentum_share * u)
    tl.store(shared + offset, tl.load(shared + offset, inside, 0.0) - move, inside)

    if local is not None:
        row, q = local + LOCAL_COLUMNS * tensor, tl.zeros((ROWS, BLOCK), tl.float32)
        weights, kept = _load_local(row, types, has_remainders, place, inside)
        if sent is not None:
            q = _read(record_at(sent, sent_stride, share, size, position), size, live, steps)
        if received is not None:
            owns = live & (position // share == owner)
            if tl.max(owns.to(tl.int32)) > 0:
                total, cut = _total(
                    received + position % share * size, received_stride, replicas, size, owns,
                    inside, steps, shared_gain, least_cut,
                )  # fmt: skip
                sent_on = tl.where(owns[:, None], mean * replicas, 0.0)
                weights -= overshoot * (total * cut - sent_on)
                mean += total - sent_on
        weights += own_gain * q - move
        tl.debug_barrier()  # every weight has been read
        stored = _store_values(row, types, place, inside, tl.where(kept, 0.0, weights))
        if has_remainders:
            at, has_remainder = _remainders(row, place, inside)
            tl.store(at, weights - stored, has_remainder)
        if drift is not None:
            gain = drift_gain * tl.exp2(-load_log_rate(rate).to(tl.float32) / OCTAVE)
            excess = tl.where(kept, 0.0, own_weight * q - mean)
            learned = KEPT_DRIFT * _widened(tl.load(_as_bits(drift) + offset, inside, 0))
            learned += (gain * tl.load(scales + block, live, 0.0))[:, None] * excess
            tl.store(_as_bits(drift) + offset, _bf16_bits(learned), inside)


@triton.jit(do_not_specialize=_OF_A_MEAN)
def _show(
    table, tensor_of, drawn, count, steps,
    means, stride, share, size: tl.constexpr, terms: tl.constexpr, apart, first, second,
    shared, local, types: tl.constexpr, has_remainders: tl.constexpr,
):  # fmt: skip
    position, live = _positions(count)
    block = tl.load(drawn + position, live, 0)
    tensor, place, offset, inside, _ = _locate(table, tensor_of, block, live)
    record, row = record_at(means, stride, share, size, position), local + LOCAL_COLUMNS * tensor
    mean = _read_mean(record, size, terms, apart, first, second, live, steps)
    _, kept = _load_local(row, types, has_remainders, place, inside)
    shown = tl.where(kept, 0.0, tl.load(shared + offset, inside, 0.0) - mean)
    tl.debug_barrier()  # every weight has been read
    _store_values(row, types, place, inside, shown)


@triton.jit
def _correct(table, tensor_of, count, drift, gradients, types: tl.constexpr):
    block, live = _positions(count)
    tensor, place, offset, inside, _ = _locate(table, tensor_of, block.to(tl.int64), live)
    row = gradients + 2 * tensor
    inside &= (tl.load(row + ADDRESS) != 0)[:, None]
    own = _widened(tl.load(_as_bits(drift) + offset, inside, 0))
    _store_values(row, types, place, inside, _load_values(row, types, place, inside) - own)
