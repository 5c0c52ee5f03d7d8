"""`reference.draw` and `reference.learn`, fused for CPUs with Numba."""

import numpy as np
import torch
from torch import Tensor

from gsbp_ray.compression.gsbp.kernels import posterior as p
from gsbp_ray.compression.gsbp.kernels.arguments import Draw
from gsbp_ray.compression.gsbp.kernels.posterior import Posterior
from gsbp_ray.compression.replica.addresses import carray, compiled, inlined, pointer

_STATE = "i2[::1], i4[::1]"


def draw(posterior: Posterior, count: int, salt: int) -> Draw:
    energy, age, keys, *tables = _arrays(posterior)
    _keys(energy, age, keys, *tables[:4], posterior.overdue_age, posterior.overdue_key, salt)
    return Draw(*map(torch.from_numpy, _take_largest(keys, age, posterior.key_limit, count, salt)))


def learn(posterior: Posterior, drawn: Draw, terms: Tensor, rate: Tensor) -> None:
    energy, age, _, *tables = _arrays(posterior)
    addresses = drawn.blocks.data_ptr(), drawn.ages.data_ptr(), terms.data_ptr(), rate.data_ptr()
    _learn(energy, age, *tables[4:], *addresses, tuple(terms.shape), terms.stride())


def _arrays(posterior: Posterior) -> list[np.ndarray]:
    """The energies, the ages, room for the keys, and the tables."""
    if not posterior.workspace:
        state = posterior.energy, posterior.age, torch.empty_like(posterior.age)
        posterior.workspace = [tensor.numpy() for tensor in (*state, *posterior.tables)]
    return posterior.workspace


@inlined
def _look_up(table: np.ndarray, index: int) -> int:
    return table[np.uint64(min(max(index, 0), len(table) - 1))]


@compiled(f"void({_STATE}, i4[::1], i4[::1], i4[::1], i4[::1], i4[::1], i8, i8, i8)")
def _keys(
    energy: np.ndarray,
    age: np.ndarray,
    keys: np.ndarray,
    weight: np.ndarray,
    likelihood: np.ndarray,
    prior: np.ndarray,
    noise: np.ndarray,
    overdue_age: int,
    overdue_key: int,
    salt: int,
) -> None:
    top = energy[0]
    for block in range(len(energy)):
        top = max(top, energy[block])
    weights = 0
    for block in range(len(energy)):
        weights += _look_up(weight, top - energy[block])
    origin = (weight > weights // len(energy)).sum() + p.BELOW_MEAN - top

    # The hash has a loop of its own, which vectorises; the look-ups after it do not.
    for block in range(len(energy)):
        age[block] += 1
        mixed = np.uint32((block + salt) * p.MIX_1)
        keys[block] = np.uint32((mixed ^ mixed >> 15) * p.MIX_2) >> 32 - p.NOISE_BITS
    for block in range(len(energy)):
        waited = np.uint32(min(max(age[block], 0), len(prior) - 1))
        key = _look_up(likelihood, origin + energy[block]) + prior[waited]
        key += noise[np.uint32(keys[block])]
        keys[block] = overdue_key + waited if waited >= overdue_age else key * (waited > 0)


@compiled("Tuple((i8[::1], i4[::1], i8[::1]))(i4[::1], i4[::1], i8, i8, i8)")
def _take_largest(
    keys: np.ndarray, age: np.ndarray, key_limit: int, count: int, salt: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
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

    ages, checksum = np.empty(count, np.int32), salt
    for place in range(count):
        checksum += drawn[place] ** 2
        ages[place], age[np.uint64(drawn[place])] = age[np.uint64(drawn[place])], p.IN_FLIGHT
    return drawn[:count], ages, np.full(1, checksum)


@compiled(f"void({_STATE}, i4[::1], i4[::1], i4[::1], i8, i8, i8, i8, {'UniTuple(i8, 4), ' * 2})")
def _learn(
    energy: np.ndarray,
    age: np.ndarray,
    log_age: np.ndarray,
    log_add: np.ndarray,
    scale_energy: np.ndarray,
    drawn_at: int,
    ages_at: int,
    terms_at: int,
    rate_at: int,
    shape: tuple[int, ...],
    strides: tuple[int, ...],
) -> None:
    terms, owners, share, size = shape
    drawn = carray(pointer(drawn_at), (owners, share), np.int64)
    ages = carray(pointer(ages_at), (owners, share), np.int32)
    rate = carray(pointer(rate_at), 1, np.int16)[0]
    for owner in range(owners):
        row = terms_at + owner * strides[1]
        first = carray(pointer(row), (share, size), np.uint8)
        last = carray(pointer(row + (terms - 1) * strides[0]), (share, size), np.uint8)
        for slot in range(share):
            block = np.uint64(drawn[owner, slot])
            kept = energy[block] + p.KEPT
            learned = scale_energy[max(first[slot, 0], last[slot, 0])] + p.LEARNED
            learned -= rate + _look_up(log_age, ages[owner, slot])
            combined = max(kept, learned) + _look_up(log_add, abs(kept - learned))
            energy[block] = max(combined, p.NO_ENERGY)
            age[block] = 0
