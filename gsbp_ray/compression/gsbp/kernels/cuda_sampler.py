"""`reference.draw` and `reference.learn`, fused for GPUs with Triton.

Keys are small integers, so a histogram gives the threshold, and the draw needs no sort.
"""

# Triton reads annotations as its own types, so the kernels' arguments have none.
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from gsbp_ray.compression.gsbp.kernels import posterior as p
from gsbp_ray.compression.gsbp.kernels.arguments import Draw
from gsbp_ray.compression.gsbp.kernels.posterior import Posterior
from gsbp_ray.compression.replica.triton_launch import launch

# A kernel sees only the globals that are marked as constant.
SPAN = tl.constexpr(1024)  # the blocks that a program has in hand at once
MOST_PROGRAMS = tl.constexpr(1024)
COPIES = tl.constexpr(8)  # of the histogram, so that fewer programs add to one place
WEIGHTS, BELOW_MEAN = tl.constexpr(p.WEIGHTS), tl.constexpr(p.BELOW_MEAN)
MIX_1, MIX_2, LOW_32 = tl.constexpr(p.MIX_1), tl.constexpr(p.MIX_2), tl.constexpr(p.LOW_32)
NOISE_BITS, NO_ENERGY = tl.constexpr(p.NOISE_BITS), tl.constexpr(p.NO_ENERGY)
KEPT, LEARNED, IN_FLIGHT = tl.constexpr(p.KEPT), tl.constexpr(p.LEARNED), tl.constexpr(p.IN_FLIGHT)
# What the kernels of a draw pass on. The top energy is counted from `NO_ENERGY`.
TOP, TOTAL_WEIGHT, THRESHOLD, TIES = map(tl.constexpr, range(4))


def draw(posterior: Posterior, count: int, salt: int) -> Draw:
    tables, energy, age = posterior.tables, posterior.energy, posterior.age
    blocks, limit = age.numel(), posterior.key_limit
    if not posterior.workspace:
        sizes = blocks, COPIES.value * limit, 2 * MOST_PROGRAMS.value
        posterior.workspace = [age.new_zeros(4, dtype=torch.int64), *map(age.new_zeros, sizes)]
    found, keys, histogram, counts = posterior.workspace
    spans = triton.cdiv(blocks, SPAN.value * MOST_PROGRAMS.value)  # for each program
    programs, work = triton.cdiv(blocks, SPAN.value * spans), (found, blocks, spans)
    drawn = Draw(found.new_empty(count), age.new_empty(count), found.new_empty(1))

    launch(_find_top, programs, *work, energy)
    launch(_add_weights, programs, *work, energy, tables.weight)
    likelihood, prior = ((table, table.numel()) for table in (tables.likelihood, tables.prior))
    lookups = tables.weight, *likelihood, *prior, tables.noise
    overdue = posterior.overdue_age, posterior.overdue_key
    launch(
        _make_keys, programs, *work, energy, age, keys, histogram, limit, *lookups, *overdue, salt
    )
    launch(_find_threshold, 1, found, histogram, limit, count, drawn.checksum, salt)
    launch(_count_drawn, programs, *work, keys, counts)
    launch(_list_drawn, programs, *work, keys, counts, age, *drawn)
    return drawn


def learn(posterior: Posterior, drawn: Draw, terms: Tensor, rate: Tensor) -> None:
    tables, count = posterior.tables, drawn.blocks.numel()
    state = posterior.energy, posterior.age, drawn.blocks, drawn.ages, count
    scales = terms, terms.stride(0) * (len(terms) - 1), terms.stride(1), *terms.shape[2:]
    log_age, log_add = ((table, table.numel()) for table in (tables.log_age, tables.log_add))
    lookups = *log_age, *log_add, tables.scale_energy
    launch(_learn, triton.cdiv(count, SPAN.value), *state, *scales, rate, *lookups)


@triton.jit
def record_at(records, stride, share, size, position):
    return records + (position // share).to(tl.int64) * stride + position % share * size


@triton.jit
def load_log_rate(two_bytes):
    """They may lie at an odd address."""
    high = tl.load(two_bytes + 1).to(tl.int32)
    return ((high ^ 128) - 128) * 256 + tl.load(two_bytes).to(tl.int32)


@triton.jit
def _look_up(table, length, index):
    return tl.load(table + tl.minimum(tl.maximum(index, 0), length - 1))


@triton.jit
def _span(spans, span, blocks):
    block = (tl.program_id(0).to(tl.int64) * spans + span) * SPAN + tl.arange(0, SPAN)
    return block, block < blocks


@triton.jit
def _find_top(found, blocks, spans: tl.constexpr, energy):
    top = tl.zeros((SPAN,), tl.int32)
    for span in range(spans):
        block, live = _span(spans, span, blocks)
        top = tl.maximum(top, tl.load(energy + block, live, NO_ENERGY).to(tl.int32) - NO_ENERGY)
    tl.atomic_max(found + TOP, tl.max(top).to(tl.int64))


@triton.jit
def _add_weights(found, blocks, spans: tl.constexpr, energy, weight):
    top, total = tl.load(found + TOP) + NO_ENERGY, tl.zeros((SPAN,), tl.int64)
    for span in range(spans):
        block, live = _span(spans, span, blocks)
        total += tl.where(
            live, _look_up(weight, WEIGHTS, top - tl.load(energy + block, live, 0)), 0
        )
    tl.atomic_add(found + TOTAL_WEIGHT, tl.sum(total))


# Triton would compile again for each kind of salt: odd, a multiple of 16, and so on.
@triton.jit(do_not_specialize=["salt"])
def _make_keys(
    found, blocks, spans: tl.constexpr, energy, age, keys, histogram, limit,
    weight, likelihood, likelihoods, prior, ages, noise, overdue_age, overdue_key, salt,
):  # fmt: skip
    heavier = tl.load(weight + tl.arange(0, WEIGHTS)) > tl.load(found + TOTAL_WEIGHT) // blocks
    origin = tl.sum(heavier.to(tl.int32)) + BELOW_MEAN - tl.load(found + TOP) - NO_ENERGY
    for span in range(spans):
        block, live = _span(spans, span, blocks)
        waited = tl.load(age + block, live, 0) + 1
        mixed = (block + salt) * MIX_1 & LOW_32
        mixed = (mixed ^ mixed >> 15) * MIX_2 & LOW_32
        key = _look_up(likelihood, likelihoods, origin + tl.load(energy + block, live, 0))
        key += _look_up(prior, ages, waited) + tl.load(noise + (mixed >> 32 - NOISE_BITS))
        key = tl.where(waited >= overdue_age, overdue_key + tl.minimum(waited, ages - 1), key)
        key = tl.where(waited > 0, key, 0)
        tl.store(age + block, waited, live)
        tl.store(keys + block, key, live)
        tl.atomic_add(histogram + tl.program_id(0) % COPIES * limit + key, 1, live, "relaxed")


@triton.jit(do_not_specialize=["salt", "count"])
def _find_threshold(found, histogram, limit, count, checksum, salt):
    """From the largest key down. It leaves the histogram and the sums at zero for the next draw."""
    passed, above, seen, done = tl.zeros((), tl.int32), tl.zeros((), tl.int32), count * 0, count * 0
    while done < limit:
        key = limit - 1 - done - tl.arange(0, SPAN)
        at, live = histogram + tl.arange(0, COPIES)[:, None] * limit + key[None, :], key >= 0
        counts = tl.sum(tl.load(at, live[None, :], 0), 0)
        tl.debug_barrier()  # every count has been read
        tl.store(at, 0, live[None, :])
        is_above = seen + tl.cumsum(counts, 0) < count
        passed += tl.sum(is_above.to(tl.int32))
        above += tl.sum(tl.where(is_above, counts, 0))
        seen += tl.sum(counts)
        done += SPAN
    tl.store(found + THRESHOLD, limit - 1 - passed)
    tl.store(found + TIES, count - above)
    tl.store(found + TOP, 0)
    tl.store(found + TOTAL_WEIGHT, 0)
    tl.store(checksum, salt)


@triton.jit
def _count_drawn(found, blocks, spans: tl.constexpr, keys, counts):
    """For each program, its keys above the threshold, and those on it."""
    threshold = tl.load(found + THRESHOLD)
    above, tied = tl.zeros((SPAN,), tl.int32), tl.zeros((SPAN,), tl.int32)
    for span in range(spans):
        block, live = _span(spans, span, blocks)
        key = tl.load(keys + block, live, -1)
        above += (key > threshold).to(tl.int32)
        tied += (key == threshold).to(tl.int32)
    tl.store(counts + tl.program_id(0), tl.sum(above))
    tl.store(counts + MOST_PROGRAMS + tl.program_id(0), tl.sum(tied))


@triton.jit
def _list_drawn(found, blocks, spans: tl.constexpr, keys, counts, age, drawn, ages, checksum):
    threshold, ties = tl.load(found + THRESHOLD), tl.load(found + TIES).to(tl.int32)
    earlier = tl.arange(0, MOST_PROGRAMS)
    tied = tl.sum(tl.load(counts + MOST_PROGRAMS + earlier, earlier < tl.program_id(0), 0))
    taken = tl.sum(tl.load(counts + earlier, earlier < tl.program_id(0), 0))
    taken += tl.minimum(tied, ties)
    squares = tl.zeros((SPAN,), tl.int64)
    for span in range(spans):
        block, live = _span(spans, span, blocks)
        key = tl.load(keys + block, live, -1)
        is_tied = (key == threshold).to(tl.int32)
        is_drawn = (key > threshold) | (key == threshold) & (tied + tl.cumsum(is_tied, 0) <= ties)
        place = taken + tl.cumsum(is_drawn.to(tl.int32), 0) - 1
        tl.store(drawn + place, block, is_drawn)
        tl.store(ages + place, tl.load(age + block, is_drawn, 0), is_drawn)
        tl.debug_barrier()  # every age has been read
        tl.store(age + block, IN_FLIGHT, is_drawn)
        squares += tl.where(is_drawn, block * block, 0)
        tied += tl.sum(is_tied)
        taken += tl.sum(is_drawn.to(tl.int32))
    tl.atomic_add(checksum, tl.sum(squares))


@triton.jit(do_not_specialize=["count", "to_second", "stride", "share"])
def _learn(
    energy, age, drawn, drawn_ages, count, terms, to_second, stride, share, size: tl.constexpr,
    rate, log_age, ages, log_add, distances, scale_energy,
):  # fmt: skip
    position = tl.program_id(0) * SPAN + tl.arange(0, SPAN)
    live = position < count
    block, record = (
        tl.load(drawn + position, live, 0),
        record_at(terms, stride, share, size, position),
    )
    first, last = tl.load(record, live, 0), tl.load(record + to_second, live, 0)
    scale = tl.maximum(first.to(tl.int32), last.to(tl.int32))
    kept = tl.load(energy + block, live, 0).to(tl.int32) + KEPT
    learned = tl.load(scale_energy + scale) + LEARNED - load_log_rate(rate)
    learned -= _look_up(log_age, ages, tl.load(drawn_ages + position, live, 0))
    combined = tl.maximum(kept, learned) + _look_up(log_add, distances, tl.abs(kept - learned))
    tl.store(energy + block, tl.maximum(combined, NO_ENERGY).to(tl.int16), live)
    tl.store(age + block, 0, live)
