"""The kernels of `reference`, fused for CPUs with Numba.

They take tensors as addresses, in tuples of integers. Numba has no fp16, so a model that has any
is left to `reference`.
"""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from gsbp_ray.compression import blocks as b
from gsbp_ray.compression.blocks import BLOCK, Blocks
from gsbp_ray.compression.checks import status
from gsbp_ray.compression.gsbp.kernels import arguments as a
from gsbp_ray.compression.gsbp.kernels import reference, simd, wire
from gsbp_ray.compression.gsbp.kernels.cpu_sampler import draw, learn
from gsbp_ray.compression.gsbp.kernels.posterior import OCTAVE
from gsbp_ray.compression.gsbp.update_rule import UpdateRule
from gsbp_ray.compression.replica import local_weights as w
from gsbp_ray.compression.replica.addresses import compiled, numba, pointer
from gsbp_ray.compression.replica.local_weights import LocalWeights

__all__ = ["correct", "draw", "encode", "land", "learn", "reduce", "reduce_weighted", "show"]

# Drawn blocks are scattered, so the processor cannot guess them: fetch this many ahead.
AHEAD = 8
_STEPS = wire.step_table(torch.device("cpu")).numpy()
_ZERO, _ONE = cast(float, np.float32(0)), cast(float, np.float32(1))  # 1.0 would be fp64
_NON_FINITE, _NONE_KEPT = int(status.Status.NON_FINITE), cast(int, np.uint64(0))

Places = tuple[int, int, int, int]  # the table of tensors, each block's tensor, the drawn, how many
Records = tuple[int, int, int, int, int]  # their address, the bytes between rows, and their shape
_PLACES, _RECORDS, _NO_RECORDS = "UniTuple(i8, 4)", "UniTuple(i8, 5)", (0, 0, 0, 0, 0)
_MEAN = f"{_RECORDS}, i8, f4, f4"

_inlined = numba.njit(forceinline=True, error_model="numpy", _nrt=False)


def encode(
    blocks: Blocks,
    drawn: Tensor,
    shared: Tensor,
    local: LocalWeights,
    records: Tensor,
    header: a.Header | None = None,
) -> None:
    if w.FP16 in local.types:
        return reference.encode(blocks, drawn, shared, local, records, header)
    fields = 0, 0, 0, 0
    if header:
        is_edited = _address(header.is_edited)
        fields = header.rows.data_ptr(), header.checksum.data_ptr(), header.rate, is_edited
    weights = shared.data_ptr(), local.table.data_ptr()
    return _encode(_places(blocks, drawn), *weights, _records(records), *fields)


def reduce(
    blocks: Blocks, owned: Tensor, received: Tensor, reduced: Tensor, rule: UpdateRule
) -> None:
    own = reduced.data_ptr(), 0, 1, *reduced.shape
    _reduce(_places(blocks, owned), _records(received), own, rule.shared_gain, rule.stride)


def reduce_weighted(
    blocks: Blocks,
    drawn: Tensor,
    terms: Sequence[tuple[Tensor, float]],
    reduced: Tensor,
    error: a.RoundingError,
    unsent: Tensor | None,
    payback: float,
) -> None:
    """For a hub: encode r = m + `error`, of which the rest stays there.

    m is the sum of the `terms`, each a site's records with their weight. Where there is `unsent`,
    that adds up m - r as a drift does, and r gets a `payback` of it.
    """
    received = np.array([records.data_ptr() for records, _ in terms], np.int64)
    weights = np.array([weight for _, weight in terms], np.float32)
    errors = *map(Tensor.data_ptr, error), _address(unsent), payback
    _reduce_weighted(_places(blocks, drawn), received, weights, _records(reduced), *errors)


def land(
    blocks: Blocks,
    shared: a.SharedTensors,
    rule: UpdateRule,
    landing: a.Landing,
    local: LocalWeights | None = None,
    update: a.DriftUpdate | None = None,
) -> None:
    if local and w.FP16 in local.types:
        return reference.land(blocks, shared, rule, landing, local, update)
    own = _records(landing.sent), _records(landing.received), landing.owner
    weights = *map(Tensor.data_ptr, shared), local.table.data_ptr() if local else 0
    of_momentum = rule.outer_momentum, rule.direct_gain, rule.momentum_share
    gains = *of_momentum, rule.overshoot, rule.shared_gain, rule.stride
    learning: tuple[Any, ...] = 0, 0, 0, 0, 1
    if update and landing.sent is not None:
        addresses = map(Tensor.data_ptr, (update.drift, update.scales, update.rate))
        learning = *addresses, update.gain, update.weight
    round_ = _places(blocks, landing.drawn), *_mean(landing.mean), *own
    return _land(*round_, *weights, *gains, rule.restart_margin, rule.cooldown, *learning)


def show(blocks: Blocks, drawn: Tensor, shared: Tensor, mean: a.Mean, local: LocalWeights) -> None:
    if w.FP16 in local.types:
        return reference.show(blocks, drawn, shared, mean, local)
    return _show(_places(blocks, drawn), *_mean(mean), shared.data_ptr(), local.table.data_ptr())


def correct(blocks: Blocks, drift: Tensor, gradients: Sequence[Tensor | None]) -> None:
    table = np.array(w.rows_of_gradients(gradients))
    if w.FP16 in table[:, w.TYPE]:
        return reference.correct(blocks, drift, gradients)
    return _correct(blocks.table.data_ptr(), drift.data_ptr(), table)


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _places(blocks: Blocks, chosen: Tensor) -> Places:
    return blocks.table.data_ptr(), blocks.tensor_of.data_ptr(), chosen.data_ptr(), chosen.numel()


def _records(records: Tensor | None) -> Any:
    if records is None:
        return _NO_RECORDS
    return records.data_ptr(), records.stride(-3), *records.shape[-3:]


def _mean(mean: a.Mean) -> tuple[Any, ...]:
    """The first term, how far the second lies from it or else 0, and their shares."""
    to_second = mean.terms.stride(0) * (len(mean.shares) - 1)
    return _records(mean.terms), to_second, mean.shares[0], mean.shares[-1]


@_inlined
def _locate(places: Places, position: int) -> tuple[int, int, int, int, int]:
    """A drawn block's number, its tensor, its start in that and in the model, and its length."""
    table, tensor_of, drawn, count = places
    block = simd.load_int64(drawn + 8 * min(position, count - 1))
    tensor = simd.load_int32(tensor_of + 4 * block)
    row = table + 8 * b.COLUMNS * tensor
    start, width = (block - _column(row, b.FIRST_BLOCK)) * BLOCK, _column(row, b.WIDTH)
    length = min(width - start, BLOCK)
    if length <= 0:  # past the first row
        padded = (width + BLOCK - 1) // BLOCK * BLOCK
        start, length = start // padded * width + start % padded, min(width - start % padded, BLOCK)
    return block, tensor, start, _column(row, b.OFFSET) + start, length


@_inlined
def _column(row: int, column: int) -> int:
    return simd.load_int64(row + 8 * column)


@_inlined
def _locate_local(local: int, tensor: int, start: int) -> tuple[int, bool, int, bool]:
    """A block's address, whether it is bf16, its remainder's address, whether it keeps zeros."""
    row = local + 8 * w.COLUMNS * tensor
    is_bf16 = _column(row, w.TYPE) == w.BF16
    address = _column(row, w.ADDRESS) + (2 if is_bf16 else 4) * start
    if not _column(row, w.REMAINDER_START) <= start < _column(row, w.REMAINDER_STOP):
        return address, is_bf16, 0, False
    remainder = _column(row, w.REMAINDER_ADDRESS) + 4 * start
    return address, is_bf16, remainder, _column(row, w.KEEPS_ZEROS) != 0


@_inlined
def _prefetch_local(local: int, tensor: int, start: int) -> None:
    address, is_bf16, remainder, _ = _locate_local(local, tensor, start)
    if is_bf16:
        simd.prefetch_bf16(address)
    else:
        simd.prefetch(address)
    if remainder:
        simd.prefetch(remainder)


@_inlined
def _load_local(local: int, tensor: int, start: int, length: int) -> tuple[Any, int]:
    """A block's weights, and a bit for each of its kept zeros."""
    address, is_bf16, remainder, keeps_zeros = _locate_local(local, tensor, start)
    values = simd.load_bf16(address, length) if is_bf16 else simd.load(address, length)
    kept = simd.equal(values, simd.fill(0))
    if not (keeps_zeros and ~kept):
        kept = _NONE_KEPT
    return values + simd.load(remainder, length) if remainder else values, kept


@_inlined
def _store_values(address: int, is_bf16: bool, length: int, weights: Any, kept: int) -> Any:
    """Returns them as they are stored."""
    values = simd.select(kept, simd.fill(0), weights) if kept else weights
    if is_bf16:
        values = simd.round_to_bf16(values)
        simd.store_bf16(address, length, values)
    else:
        simd.store(address, length, values)
    return values


@_inlined
def _record(records: Records, owner: int, slot: int) -> int:
    return records[0] + owner * records[1] + slot * records[4]


@_inlined
def _scale(values: Any, length: int) -> int:
    bits = simd.float_bits(simd.total(values * values) / np.float32(length))
    exponent, mantissa = bits >> 23 & 0xFF, bits & 0x7FFFFF
    scale = 2 * exponent + wire.EXPONENT_OFFSET
    scale += (mantissa >= wire.FIRST_MANTISSA) + (mantissa >= wire.SECOND_MANTISSA)
    return wire.NON_FINITE if exponent == 0xFF else min(max(scale, 0), wire.LARGEST)


@_inlined
def _write(record: int, size: int, values: Any, scale: int) -> None:
    simd.store_byte(record, scale)
    simd.store_bits(record + wire.SIGNS_AT, simd.less(values, simd.fill(0)))
    if size > wire.LARGE_AT:
        large = simd.less(simd.fill(_STEPS[scale]), simd.absolute(values))
        simd.store_bits(record + wire.LARGE_AT, large)


@_inlined
def _read(record: int, size: int) -> Any:
    step = _STEPS[simd.load_byte(record)]
    negative = simd.load_bits(record + wire.SIGNS_AT)
    steps = simd.select(negative, simd.fill(-step), simd.fill(step))
    if size == wire.LARGE_AT:
        return simd.fill(wire.ONE_BIT_LEVEL) * steps
    large = simd.load_bits(record + wire.LARGE_AT)
    return simd.select(large, simd.fill(1.5), simd.fill(0.5)) * steps


@_inlined
def _read_mean(record: int, size: int, to_second: int, first: float, second: float) -> Any:
    mean = simd.fill(first) * _read(record, size)
    return mean + simd.fill(second) * _read(record + to_second, size) if to_second else mean


@_inlined
def _inside(values: Any, length: int) -> Any:
    return values if length == BLOCK else simd.select((1 << length) - 1, values, simd.fill(0))


@_inlined
def _total(
    received: Records, slot: int, length: int, shared_gain: float, stride: float
) -> tuple[Any, float]:
    replicas, size = received[2], received[4]
    total, cut = simd.fill(0), _ONE
    for replica in range(replicas):
        total = total + _read(_record(received, replica, slot), size)
    total = _inside(total, length)
    if stride < 1:
        squares = simd.fill(0)
        for replica in range(replicas):
            code = _inside(_read(_record(received, replica, slot), size), length)
            squares = squares + code * code
        allowed = replicas * simd.total(squares) / shared_gain**2
        exact = np.sqrt(allowed / max(simd.total(total * total), wire.TINY))
        rounded = np.floor(exact * wire.CUT_LEVELS) / wire.CUT_LEVELS
        cut = min(max(rounded, stride), 1)
    return total, cut


@_inlined
def _restarts(mean: Any, velocity: Any, margin: int) -> bool:
    zero, pushed = simd.fill(0), velocity + simd.fill(2) * mean
    down, up = simd.less(pushed, zero), simd.less(zero, pushed)
    falling, rising = simd.less(velocity, zero), simd.less(zero, velocity)
    opposed = simd.count_set(down & rising | up & falling)
    return opposed - simd.count_set(down & falling | up & rising) >= margin


@compiled(f"void({_PLACES}, i8, i8, {_RECORDS}, i8, i8, i8, i8)")
def _encode(
    places: Places, shared: int, local: int, records: Records,
    headers: int, checksum: int, rate: int, is_edited: int,
) -> None:  # fmt: skip
    _, stride, owners, share, size = records
    withholds, largest = is_edited != 0 and simd.load_byte(is_edited) != 0, 0
    for owner in range(owners):
        for slot in range(share):
            _, tensor, start, offset, _ = _locate(places, owner * share + slot + AHEAD)
            simd.prefetch(shared + 4 * offset)
            _prefetch_local(local, tensor, start)
            _, tensor, start, offset, length = _locate(places, owner * share + slot)
            residual = simd.load(shared + 4 * offset, length)
            residual = residual - _load_local(local, tensor, start, length)[0]
            scale = _scale(residual, length)
            largest = max(largest, scale)
            if not withholds:
                _write(_record(records, owner, slot), size, residual, scale)
    for owner in range(owners if headers else 0):
        header = numba.carray(pointer(headers + owner * stride), 3, np.int16)
        header[status.CHECKSUM] = (simd.load_int64(checksum) & a.CHECKSUM_BITS) % a.CHECKSUM_LIMIT
        header[status.RATE] = rate
        header[status.STATUS] = _NON_FINITE * (largest == wire.NON_FINITE)
        header[status.STATUS] |= status.EDITED * withholds


@compiled(f"void({_PLACES}, {_RECORDS}, {_RECORDS}, f4, f4)")
def _reduce(
    places: Places, received: Records, reduced: Records, shared_gain: float, stride: float
) -> None:
    for slot in range(places[3]):
        length = _locate(places, slot)[4]
        total, cut = _total(received, slot, length, shared_gain, stride)
        mean = total * simd.fill(cut) * simd.fill(1 / received[2])
        _write(_record(reduced, 0, slot), reduced[4], mean, _scale(mean, length))


@compiled(f"void({_PLACES}, i8[::1], f4[::1], {_RECORDS}, i8, i8, i8, f4)")
def _reduce_weighted(
    places: Places, received: np.ndarray, weights: np.ndarray, reduced: Records,
    counts: int, scales: int, unsent: int, payback: float,
) -> None:  # fmt: skip
    size = reduced[4]
    for slot in range(places[3]):
        simd.prefetch_bf16(counts + _locate(places, slot + AHEAD)[3])
        block, _, _, offset, length = _locate(places, slot)
        mean, record = simd.fill(0), _record(reduced, 0, slot)
        for site in range(len(weights)):
            mean = mean + simd.fill(weights[site]) * _read(received[site] + slot * size, size)
        owed = simd.load_bf16(unsent + 2 * offset, length) if unsent else simd.fill(0)
        unit = simd.fill(_STEPS[simd.load_byte(scales + block)] / wire.ERROR_UNITS)
        total = _inside(mean, length) + unit * simd.load_int8(counts + offset, length)
        total = total + simd.fill(payback) * owed
        scale = _scale(total, length)
        _write(record, size, total, scale)
        rest = _inside(total - _read(record, size), length)
        scale = _scale(rest, length)
        simd.store_byte(scales + block, scale)
        per_unit = simd.fill(wire.ERROR_UNITS / max(_STEPS[scale], wire.TINY))
        simd.store_int8(counts + offset, length, per_unit * rest)
        if unsent:
            owed = simd.fill(1 - a.DRIFT_DECAY) * owed + mean - _read(record, size)
            simd.store_bf16(unsent + 2 * offset, length, simd.round_to_bf16(owed))


@compiled(
    f"void({_PLACES}, {_MEAN}, {_RECORDS}, {_RECORDS}, i8, i8, i8, i8, i8, f4, f4, f4, f4, f4, f4,"
    " i8, i8, i8, i8, i8, f4, f4)"
)
def _land(
    places: Places, terms: Records, to_second: int, first: float, second: float,
    sent: Records, received: Records, own: int,
    shared: int, velocity: int, cooldown: int, local: int,
    momentum: float, direct_gain: float, momentum_share: float,
    overshoot: float, shared_gain: float, stride: float,
    margin: int, full_cooldown: int,
    drift: int, scales: int, rate: int, drift_gain: float, own_weight: float,
) -> None:  # fmt: skip
    _, _, owners, share, size = terms
    if drift:
        drift_gain *= 2 ** (-numba.carray(pointer(rate), 1, np.int16)[0] / OCTAVE)
    for owner in range(owners):
        for slot in range(share):
            _, tensor, start, offset, _ = _locate(places, owner * share + slot + AHEAD)
            simd.prefetch(shared + 4 * offset)
            if momentum:
                simd.prefetch_bf16(velocity + 2 * offset)
            if local:
                _prefetch_local(local, tensor, start)
            if drift:
                simd.prefetch_bf16(drift + 2 * offset)

            block, tensor, start, offset, length = _locate(places, owner * share + slot)
            record = _record(terms, owner, slot)
            mean = _inside(_read_mean(record, size, to_second, first, second), length)
            move, own_gain = simd.fill(shared_gain) * mean, overshoot
            if momentum:
                u, kept_share, left = simd.load_bf16(velocity + 2 * offset, length), momentum, 0
                if full_cooldown:
                    left = max(simd.load_byte(cooldown + block) - 1, 0)
                    left = full_cooldown if _restarts(mean, u, margin) else left
                    simd.store_byte(cooldown + block, left)
                    if left:
                        move, own_gain, kept_share = mean, _ONE, _ZERO
                u = simd.fill(kept_share) * u + move
                simd.store_bf16(velocity + 2 * offset, length, simd.round_to_bf16(u))
                if not left:
                    move = simd.fill(direct_gain) * move + simd.fill(momentum_share) * u
            simd.store(shared + 4 * offset, length, simd.load(shared + 4 * offset, length) - move)
            if not local:
                continue

            weights, kept = _load_local(local, tensor, start, length)
            q = _read(_record(sent, owner, slot), size) if sent[0] else simd.fill(0)
            if received[0] and owner == own:
                total, cut = _total(received, slot, length, shared_gain, stride)
                sent_on = simd.fill(received[2]) * mean
                weights = weights - simd.fill(overshoot) * (total * simd.fill(cut) - sent_on)
                mean = mean + (total - sent_on)
            weights = weights + (simd.fill(own_gain) * q - move)
            address, is_bf16, remainder, _ = _locate_local(local, tensor, start)
            stored = _store_values(address, is_bf16, length, weights, kept)
            if remainder:
                simd.store(remainder, length, weights - stored)
            if drift:
                excess = simd.fill(own_weight) * q - mean
                excess = simd.select(kept, simd.fill(0), excess) if kept else excess
                gain = drift_gain * numba.carray(pointer(scales + 4 * block), 1, np.float32)[0]
                learned = simd.fill(1 - a.DRIFT_DECAY) * simd.load_bf16(drift + 2 * offset, length)
                learned = simd.round_to_bf16(learned + simd.fill(gain) * excess)
                simd.store_bf16(drift + 2 * offset, length, learned)


@compiled(f"void({_PLACES}, {_MEAN}, i8, i8)")
def _show(
    places: Places, terms: Records, to_second: int, first: float, second: float,
    shared: int, local: int,
) -> None:  # fmt: skip
    _, _, owners, share, size = terms
    for owner in range(owners):
        for slot in range(share):
            _, tensor, start, offset, length = _locate(places, owner * share + slot)
            mean = _read_mean(_record(terms, owner, slot), size, to_second, first, second)
            address, is_bf16, _, _ = _locate_local(local, tensor, start)
            shown = simd.load(shared + 4 * offset, length) - mean
            kept = _load_local(local, tensor, start, length)[1]
            _store_values(address, is_bf16, length, shown, kept)


@compiled("void(i8, i8, i8[:, ::1])")
def _correct(table: int, drift: int, gradients: np.ndarray) -> None:
    for tensor in range(len(gradients)):
        row, address = table + 8 * b.COLUMNS * tensor, gradients[tensor, w.ADDRESS]
        size, own = _column(row, b.SIZE), drift + 2 * _column(row, b.OFFSET)
        is_bf16 = gradients[tensor, w.TYPE] == w.BF16
        for start in range(0, size if address else 0, BLOCK):
            length, at = min(size - start, BLOCK), address + (2 if is_bf16 else 4) * start
            gradient = simd.load_bf16(at, length) if is_bf16 else simd.load(at, length)
            corrected = gradient - simd.load_bf16(own + 2 * start, length)
            _store_values(at, is_bf16, length, corrected, _NONE_KEPT)
