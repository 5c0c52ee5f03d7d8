"""The kernels of `reference`, fused for CPUs with Numba."""

from typing import Any, cast

import numba
import numpy as np
import torch
from torch import Tensor

from gsbp_ray.compression.gsbp.kernels import posterior as p
from gsbp_ray.compression.gsbp.kernels import simd, wire
from gsbp_ray.compression.gsbp.kernels.blocks import (
    FIRST_BLOCK,
    LOCAL_ADDRESS,
    SHARED_ADDRESS,
    SIZE,
    Blocks,
    Momentum,
)
from gsbp_ray.compression.gsbp.kernels.posterior import Posterior
from gsbp_ray.compression.gsbp.update_rule import UpdateRule

# Drawn blocks are scattered, so the processor cannot guess them: fetch this many ahead.
AHEAD = 8
_STEPS = wire.step_table(torch.device("cpu")).numpy()
_PLACES = "i8[:, ::1], i4[::1], i8[::1]"  # the types of what `_places` returns
_RECORDS = "u1[:, :, :]"
_ZERO, _ONE = cast(float, np.float32(0)), cast(float, np.float32(1))  # 1.0 would be fp64

_inlined = numba.njit(forceinline=True, error_model="numpy", _nrt=False)


def _compiled(signature: str) -> Any:
    """Compile on import, so that no training step pays for it."""
    return numba.njit(signature, cache=True, nogil=True, error_model="numpy")


def draw(posterior: Posterior, count: int, salt: int) -> Tensor:
    state = posterior.energy.numpy(), posterior.age.numpy()
    tables = (table.numpy() for table in posterior.tables[:4])
    keys = _keys(*state, *tables, posterior.overdue_age, posterior.overdue_key, salt)
    return torch.from_numpy(_largest(keys, posterior.key_limit, count))


def learn(posterior: Posterior, drawn: Tensor, records: Tensor, rate: Tensor) -> None:
    state = posterior.energy.numpy(), posterior.age.numpy()
    tables = (table.numpy() for table in posterior.tables[4:])
    _learn(*state, *tables, drawn.numpy(), records.numpy(), int(rate))


def encode(blocks: Blocks, drawn: Tensor, records: Tensor) -> None:
    _encode(*_places(blocks, drawn), records.numpy())


def reduce(
    blocks: Blocks, owned: Tensor, received: Tensor, reduced: Tensor, rule: UpdateRule
) -> None:
    payloads = received.numpy(), reduced.numpy()[None]
    _reduce(*_places(blocks, owned), *payloads, rule.shared_gain, rule.stride)


def feed_back(
    blocks: Blocks, owned: Tensor, received: Tensor, reduced: Tensor, rule: UpdateRule
) -> None:
    payloads = received.numpy(), reduced.numpy()[None]
    _feed_back(*_places(blocks, owned), *payloads, rule.shared_gain, rule.stride, rule.overshoot)


def apply(
    blocks: Blocks, drawn: Tensor, sent: Tensor, terms: Tensor, outer: Momentum, rule: UpdateRule
) -> None:
    means = terms.numpy()
    payloads = sent.numpy(), means[0], means[-1], len(means)
    momentum = outer.velocity.data_ptr(), outer.cooldown.numpy(), rule.outer_momentum
    gains = rule.overshoot, rule.shared_gain, rule.restart_margin, rule.cooldown
    _apply(*_places(blocks, drawn), *payloads, *momentum, *gains)


def reduce_weighted(
    blocks: Blocks, drawn: Tensor, received: Tensor, weights: Tensor, error: Tensor, reduced: Tensor
) -> None:
    """For a hub: encode `error` plus the weighted sum of `received`, and leave the rest there."""
    arrays = received.numpy(), weights.numpy(), error.data_ptr(), reduced.numpy()
    _reduce_weighted(*_places(blocks, drawn), *arrays)


def _places(blocks: Blocks, chosen: Tensor) -> tuple[np.ndarray, ...]:
    return blocks.table.numpy(), blocks.tensor_of.numpy(), chosen.numpy()


@_inlined
def _look_up(table: np.ndarray, index: int) -> int:
    return table[np.uint64(min(max(index, 0), len(table) - 1))]


@_compiled("i4[::1](i2[::1], i4[::1], i4[::1], i4[::1], i4[::1], i4[::1], i8, i8, i8)")
def _keys(
    energy: np.ndarray,
    age: np.ndarray,
    weight: np.ndarray,
    likelihood: np.ndarray,
    prior: np.ndarray,
    noise: np.ndarray,
    overdue_age: int,
    overdue_key: int,
    salt: int,
) -> np.ndarray:
    top = energy[0]
    for block in range(len(energy)):
        top = max(top, energy[block])
    weights = 0
    for block in range(len(energy)):
        weights += _look_up(weight, top - energy[block])
    origin = (weight > weights // len(energy)).sum() + p.BELOW_MEAN - top

    # The hash has a loop of its own, which vectorises; the look-ups after it do not.
    keys = np.empty(len(energy), np.int32)
    for block in range(len(energy)):
        age[block] += 1
        mixed = np.uint32((block + salt) * p.MIX_1)
        keys[block] = np.uint32((mixed ^ mixed >> 15) * p.MIX_2) >> 32 - p.NOISE_BITS
    for block in range(len(energy)):
        waited = np.uint32(min(max(age[block], 0), len(prior) - 1))
        key = _look_up(likelihood, origin + energy[block]) + prior[waited]
        key += noise[np.uint32(keys[block])]
        keys[block] = overdue_key + waited if waited >= overdue_age else key * (waited > 0)
    return keys


@_compiled("i8[::1](i4[::1], i8, i8)")
def _largest(keys: np.ndarray, key_limit: int, count: int) -> np.ndarray:
    """Keys are small integers, so a histogram finds the threshold without sorting."""
    histogram = np.zeros(key_limit, np.int32)
    for key in keys:
        histogram[np.uint32(key)] += 1
    threshold, ties = key_limit - 1, count
    while histogram[threshold] < ties:
        ties -= histogram[threshold]
        threshold -= 1

    drawn = np.empty(count + 1, np.int64)
    found = 0
    for block in range(len(keys)):
        # Always write, and move on only for a hit: a branch here would be mispredicted.
        drawn[np.uint64(found)] = block
        tie = (keys[block] == threshold) & (ties > 0)
        ties -= tie
        found += (keys[block] > threshold) | tie
    return drawn[:count]


@_compiled("void(i2[::1], i4[::1], i4[::1], i4[::1], i4[::1], i8[::1], u1[:, :, :], i8)")
def _learn(
    energy: np.ndarray,
    age: np.ndarray,
    log_age: np.ndarray,
    log_add: np.ndarray,
    scale_energy: np.ndarray,
    drawn: np.ndarray,
    records: np.ndarray,
    rate: int,
) -> None:
    owners, share, _ = records.shape
    for owner in range(owners):
        for slot in range(share):
            block = drawn[owner * share + slot]
            kept = energy[block] + p.KEPT
            learned = scale_energy[records[owner, slot, 0]] + p.LEARNED
            learned -= rate + _look_up(log_age, age[block])
            combined = max(kept, learned) + _look_up(log_add, abs(kept - learned))
            energy[block] = max(combined, p.NO_ENERGY)
            age[block] = 0


@_inlined
def _locate(table: np.ndarray, tensor_of: np.ndarray, block: int) -> tuple[int, int, int]:
    """A block's address in x, its address in w, and its length."""
    row = np.uint32(tensor_of[np.uint64(block)])
    start = (block - table[row, FIRST_BLOCK]) * wire.BLOCK
    length = min(table[row, SIZE] - start, wire.BLOCK)
    return table[row, SHARED_ADDRESS] + 4 * start, table[row, LOCAL_ADDRESS] + 4 * start, length


@_inlined
def _ahead(drawn: np.ndarray, position: int) -> int:
    return drawn[np.uint64(min(position + AHEAD, len(drawn) - 1))]


@_inlined
def _record(records: np.ndarray, owner: int, slot: int) -> int:
    row = int(np.int64(records.ctypes.data)) + owner * records.strides[0]
    return row + slot * records.shape[2]


@_inlined
def _write(records: np.ndarray, owner: int, slot: int, values: Any, length: int) -> None:
    record = _record(records, owner, slot)
    bits = simd.float_bits(simd.total(values * values) / np.float32(length))
    exponent, mantissa = bits >> 23 & 0xFF, bits & 0x7FFFFF
    scale = 2 * exponent + wire.EXPONENT_OFFSET
    scale += (mantissa >= wire.FIRST_MANTISSA) + (mantissa >= wire.SECOND_MANTISSA)
    scale = wire.NON_FINITE if exponent == 0xFF else min(max(scale, 0), wire.LARGEST)
    simd.store_byte(record, scale)
    simd.store_bits(record + wire.SIGNS_AT, simd.less(values, simd.fill(0)))
    if records.shape[2] > wire.LARGE_AT:
        large = simd.less(simd.fill(_STEPS[scale]), simd.absolute(values))
        simd.store_bits(record + wire.LARGE_AT, large)


@_inlined
def _read(records: np.ndarray, owner: int, slot: int) -> Any:
    record = _record(records, owner, slot)
    step = _STEPS[simd.load_byte(record)]
    negative = simd.load_bits(record + wire.SIGNS_AT)
    steps = simd.select(negative, simd.fill(-step), simd.fill(step))
    if records.shape[2] == wire.LARGE_AT:
        return simd.fill(wire.ONE_BIT_LEVEL) * steps
    large = simd.load_bits(record + wire.LARGE_AT)
    return simd.select(large, simd.fill(1.5), simd.fill(0.5)) * steps


@_inlined
def _inside(values: Any, length: int) -> Any:
    return values if length == wire.BLOCK else simd.select((1 << length) - 1, values, simd.fill(0))


@_inlined
def _total(received: np.ndarray, slot: int, length: int, shared_gain: float, stride: float) -> Any:
    replicas = len(received)
    total = simd.fill(0)
    for replica in range(replicas):
        total = total + _read(received, replica, slot)
    total = _inside(total, length)
    if stride < 1:
        squares = simd.fill(0)
        for replica in range(replicas):
            code = _inside(_read(received, replica, slot), length)
            squares = squares + code * code
        allowed = replicas * simd.total(squares) / shared_gain**2
        cut = np.sqrt(allowed / max(simd.total(total * total), wire.TINY))
        cut = np.floor(cut * wire.CUT_LEVELS) / wire.CUT_LEVELS
        total = total * simd.fill(min(max(cut, stride), 1))
    return total


@_compiled(f"void({_PLACES}, {_RECORDS})")
def _encode(
    table: np.ndarray, tensor_of: np.ndarray, drawn: np.ndarray, records: np.ndarray
) -> None:
    owners, share, _ = records.shape
    for owner in range(owners):
        for slot in range(share):
            x, w, _ = _locate(table, tensor_of, _ahead(drawn, owner * share + slot))
            simd.prefetch(x)
            simd.prefetch(w)
            x, w, length = _locate(table, tensor_of, drawn[owner * share + slot])
            _write(records, owner, slot, simd.load(x, length) - simd.load(w, length), length)


@_compiled(f"void({_PLACES}, {_RECORDS}, {_RECORDS}, f4, f4)")
def _reduce(
    table: np.ndarray,
    tensor_of: np.ndarray,
    owned: np.ndarray,
    received: np.ndarray,
    reduced: np.ndarray,
    shared_gain: float,
    stride: float,
) -> None:
    for slot in range(len(owned)):
        length = _locate(table, tensor_of, owned[slot])[2]
        total = _total(received, slot, length, shared_gain, stride)
        _write(reduced, 0, slot, total * simd.fill(1 / len(received)), length)


@_compiled(f"void({_PLACES}, {_RECORDS}, f4[::1], i8, {_RECORDS})")
def _reduce_weighted(
    table: np.ndarray,
    tensor_of: np.ndarray,
    drawn: np.ndarray,
    received: np.ndarray,
    weights: np.ndarray,
    errors: int,
    reduced: np.ndarray,
) -> None:
    for slot in range(len(drawn)):
        simd.prefetch(errors + 4 * wire.BLOCK * _ahead(drawn, slot))
        error, length = (
            errors + 4 * wire.BLOCK * drawn[slot],
            _locate(table, tensor_of, drawn[slot])[2],
        )
        total = simd.load(error, length)
        for site in range(len(weights)):
            total = total + simd.fill(weights[site]) * _read(received, site, slot)
        _write(reduced, 0, slot, _inside(total, length), length)
        simd.store(error, length, total - _read(reduced, 0, slot))


@_inlined
def _restarts(mean: Any, velocity: Any, length: int, margin: int) -> bool:
    zero, pushed = simd.fill(0), _inside(velocity + simd.fill(2) * mean, length)
    down, up = simd.less(pushed, zero), simd.less(zero, pushed)
    falling, rising = simd.less(velocity, zero), simd.less(zero, velocity)
    opposed = simd.count_set(down & rising | up & falling)
    return opposed - simd.count_set(down & falling | up & rising) >= margin


@_compiled(f"void({_PLACES}, {_RECORDS}, {_RECORDS}, f4, f4, f4)")
def _feed_back(
    table: np.ndarray,
    tensor_of: np.ndarray,
    owned: np.ndarray,
    received: np.ndarray,
    reduced: np.ndarray,
    shared_gain: float,
    stride: float,
    overshoot: float,
) -> None:
    for slot in range(len(owned)):
        simd.prefetch(_locate(table, tensor_of, _ahead(owned, slot))[1])
        _, w, length = _locate(table, tensor_of, owned[slot])
        total = _total(received, slot, length, shared_gain, stride)
        lost = total - simd.fill(len(received)) * _read(reduced, 0, slot)
        simd.store(w, length, simd.load(w, length) - simd.fill(overshoot) * lost)


@_compiled(
    f"void({_PLACES}, {_RECORDS}, {_RECORDS}, {_RECORDS}, i8, i8, i1[::1], f4, f4, f4, i8, i8)"
)
def _apply(
    table: np.ndarray,
    tensor_of: np.ndarray,
    drawn: np.ndarray,
    sent: np.ndarray,
    first: np.ndarray,
    second: np.ndarray,
    terms: int,
    velocity: int,
    cooldown: np.ndarray,
    momentum: float,
    overshoot: float,
    shared_gain: float,
    margin: int,
    full_cooldown: int,
) -> None:
    owners, share, _ = sent.shape
    for owner in range(owners):
        for slot in range(share):
            block, ahead = drawn[owner * share + slot], _ahead(drawn, owner * share + slot)
            x, w, _ = _locate(table, tensor_of, ahead)
            simd.prefetch(x)
            simd.prefetch(w)
            x, w, length = _locate(table, tensor_of, block)
            mean = _read(first, owner, slot)
            if terms == 2:
                mean = (mean + _read(second, owner, slot)) * simd.fill(0.5)
            move, own_gain = simd.fill(shared_gain) * mean, overshoot
            if momentum:
                simd.prefetch(velocity + 4 * wire.BLOCK * ahead)
                at = velocity + 4 * wire.BLOCK * block
                u, kept = simd.load(at, wire.BLOCK), momentum
                if full_cooldown:
                    left = max(cooldown[np.uint64(block)] - 1, 0)
                    left = full_cooldown if _restarts(mean, u, length, margin) else left
                    cooldown[np.uint64(block)] = left
                    if left:
                        move, own_gain, kept = mean, _ONE, _ZERO
                u = simd.fill(kept) * u + move
                simd.store(at, wire.BLOCK, u)
                move = move + simd.fill(kept) * u
            q = simd.fill(own_gain) * _read(sent, owner, slot)
            simd.store(x, length, simd.load(x, length) - move)
            simd.store(w, length, simd.load(w, length) + (q - move))
