"""The kernels in plain torch: their definition, their test oracle, and the path for other devices.

`draw` and `learn` never wait for the device, and `reduce` touches no weights, so it can run beside
a step. `arguments` says how records are shaped.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from gsbp_ray.compression.blocks import BLOCK, Blocks, as_blocks, as_flat
from gsbp_ray.compression.checks.status import Status, withhold_if_edited, write_header
from gsbp_ray.compression.gsbp.kernels import posterior as p
from gsbp_ray.compression.gsbp.kernels import wire
from gsbp_ray.compression.gsbp.kernels.arguments import (
    CHECKSUM_BITS,
    CHECKSUM_LIMIT,
    DRIFT_DECAY,
    Draw,
    DriftUpdate,
    Header,
    Landing,
    Mean,
    SharedTensors,
)
from gsbp_ray.compression.gsbp.kernels.posterior import Posterior
from gsbp_ray.compression.gsbp.update_rule import UpdateRule
from gsbp_ray.compression.replica.local_weights import LocalWeights
from gsbp_ray.compression.replica.parameters import flat_view


def draw(posterior: Posterior, count: int, salt: int) -> Draw:
    """Age every block, and take the `count` largest keys. Of equal keys the first wins."""
    tables, age = posterior.tables, posterior.age.add_(1)
    block = torch.arange(len(age), device=age.device)
    mixed = (block + salt) * p.MIX_1 & p.LOW_32
    mixed = (mixed ^ mixed >> 15) * p.MIX_2 & p.LOW_32
    keys = (
        _look_up(tables.likelihood, _likelihood_origin(posterior) + posterior.energy.int())
        + _look_up(tables.prior, age)
        + tables.noise[mixed >> 32 - p.NOISE_BITS]
    )
    overdue = posterior.overdue_key + age.clamp(max=len(tables.prior) - 1)
    keys = torch.where(age >= posterior.overdue_age, overdue, keys) * (age > 0)
    drawn = (keys.long() * len(keys) - block).topk(count, sorted=False).indices.sort().values
    ages = age[drawn]
    age.index_fill_(0, drawn, p.IN_FLIGHT)
    return Draw(drawn, ages, drawn.square().sum(0, keepdim=True) + salt)


def learn(posterior: Posterior, drawn: Draw, terms: Tensor, rate: Tensor) -> None:
    """energy = 0.7 energy + 0.3 (RMS / rate)^2 / age; then age = 0.

    Of two terms the larger scale counts, since that of their mean would take a floating-point sum.
    """
    tables = posterior.tables
    kept = posterior.energy[drawn.blocks].int() + p.KEPT
    learned = tables.scale_energy[terms[..., 0].amax(0).flatten().long()] + p.LEARNED
    learned -= log_rate_in(rate) + _look_up(tables.log_age, drawn.ages)
    energy = torch.maximum(kept, learned) + _look_up(tables.log_add, (kept - learned).abs())
    posterior.energy.index_copy_(0, drawn.blocks, energy.clamp(min=p.NO_ENERGY).short())
    posterior.age.index_fill_(0, drawn.blocks, 0)


def encode(
    blocks: Blocks,
    drawn: Tensor,
    shared: Tensor,
    local: LocalWeights,
    records: Tensor,
    header: Header | None = None,
) -> None:
    """Write x - w of the drawn blocks into `records`."""
    residual = _stack(blocks, shared)[drawn] - _read(blocks, local)[drawn]
    records.copy_(encode_values(residual, blocks.locate(drawn)[1], records).view_as(records))
    if header:
        checksum = (header.checksum[0] & CHECKSUM_BITS) % CHECKSUM_LIMIT
        write_header(header.rows, checksum, header.rate, status_of(records[..., 0]))
        withhold_if_edited(header.rows, header.is_edited)


def reduce(
    blocks: Blocks, owned: Tensor, received: Tensor, reduced: Tensor, rule: UpdateRule
) -> None:
    """Encode the replicas' mean m as r, into `reduced`."""
    lengths = blocks.locate(owned)[1]
    total, cut = _total(received, lengths, rule)
    reduced.copy_(encode_values(total * cut / len(received), lengths, reduced))


def land(
    blocks: Blocks,
    shared: SharedTensors,
    rule: UpdateRule,
    landing: Landing,
    local: LocalWeights | None = None,
    update: DriftUpdate | None = None,
) -> None:
    """u = μ u + k r, move = a k r + b μ u, x -= move and w += β q - move.

    β is the overshoot, k the shared gain, a and b the direct gain and the momentum's, and μ the
    outer momentum; where that is 0, u is left alone. A block that is cooling down after a restart
    has μ = 0 and β = k = a = 1. The owner first keeps what `reduce` lost, as error feedback:
    w -= β N (m - r). The drift learns from q - m.
    """
    drawn, lengths = landing.drawn, blocks.locate(landing.drawn)[1]
    mean = decode_mean(landing.mean) * _inside(lengths)
    is_plain = torch.zeros(len(drawn), 1, dtype=torch.bool, device=drawn.device)
    if rule.outer_momentum:
        u = _stack(blocks, shared.velocity)[drawn].float()
    if rule.cooldown:
        # A count of signs is the same on any processor.
        restarts = ((u + 2 * mean).sign() * u.sign()).sum(1) <= -rule.restart_margin
        left = torch.where(restarts, rule.cooldown, (shared.cooldown[drawn] - 1).clamp(min=0))
        shared.cooldown[drawn], is_plain = left, left[:, None] > 0
    move = torch.where(is_plain, 1, rule.shared_gain) * mean
    if rule.outer_momentum:
        momentum = torch.where(is_plain, 0, rule.outer_momentum)
        u = momentum * u + move
        move = torch.where(is_plain, move, rule.direct_gain * move + rule.momentum_share * u)
        _put(blocks, shared.velocity, drawn, u)
    _put(blocks, shared.weights, drawn, _stack(blocks, shared.weights)[drawn] - move)
    if local is None:
        return

    q = torch.zeros_like(mean) if landing.sent is None else decode(landing.sent).flatten(0, 1)
    weights, excess = _read(blocks, local), (update.weight if update else 1) * q - mean
    if (received := landing.received) is not None:
        owned = slice(landing.owner * received.shape[1], (landing.owner + 1) * received.shape[1])
        total, cut = _total(received, lengths[owned], rule)
        weights[drawn[owned]] -= rule.overshoot * (total * cut - len(received) * mean[owned])
        excess[owned] -= total - len(received) * mean[owned]
    weights[drawn] += torch.where(is_plain, 1, rule.overshoot) * q - move
    if update and landing.sent is not None:
        # A drift would give a kept zero the gradient that it lacks.
        excess *= ~_stack(blocks, list(map(local.kept_zeros, range(len(local.views)))))[drawn]
        gain = (
            update.gain * 2 ** (-log_rate_in(update.rate) / p.OCTAVE) * update.scales[drawn, None]
        )
        drift = _stack(blocks, update.drift)[drawn].float()
        _put(blocks, update.drift, drawn, (1 - DRIFT_DECAY) * drift + gain * excess)
    is_drawn = torch.zeros_like(weights, dtype=torch.bool).index_fill_(0, drawn, True)
    parts = zip(_unstack(blocks, weights), _unstack(blocks, is_drawn), strict=True)
    for index, (values, where) in enumerate(parts):
        local.write(index, values, where)


def show(blocks: Blocks, drawn: Tensor, shared: Tensor, mean: Mean, local: LocalWeights) -> None:
    """Put x - r into the model's drawn blocks, but for its kept zeros. The remainders stay."""
    shown = _stack(blocks, local.views).float()
    shown[drawn] = _stack(blocks, shared)[drawn] - decode_mean(mean)
    for index, values in enumerate(_unstack(blocks, shown)):
        local.copy_zeros(index, values)
        local.views[index].copy_(values)


def correct(blocks: Blocks, drift: Tensor, gradients: Sequence[Tensor | None]) -> None:
    """Take the drift off each gradient, in the order of its memory."""
    for gradient, own in zip(gradients, drift.split(blocks.sizes), strict=True):
        if gradient is not None:
            values = flat_view(gradient)
            values.copy_(values.float() - own)


def status_of(scales: Tensor) -> Tensor:
    return torch.where(scales.amax() == wire.NON_FINITE, Status.NON_FINITE, Status.STEPPING)


def scale_of(mean_square: Tensor) -> Tensor:
    bits = mean_square.view(torch.int32)
    exponent, mantissa = bits >> 23 & 0xFF, bits & 0x7FFFFF
    scale = 2 * exponent + wire.EXPONENT_OFFSET
    scale = scale + (mantissa >= wire.FIRST_MANTISSA) + (mantissa >= wire.SECOND_MANTISSA)
    return torch.where(exponent == 0xFF, wire.NON_FINITE, scale.clamp(0, wire.LARGEST)).byte()


def decode(records: Tensor) -> Tensor:
    step = wire.step_table(records.device)[records[..., :1].long()]
    negative = unpack_bits(records[..., wire.SIGNS_AT : wire.LARGE_AT])
    magnitude = wire.ONE_BIT_LEVEL * step
    if records.shape[-1] > wire.LARGE_AT:
        magnitude = torch.where(unpack_bits(records[..., wire.LARGE_AT :]), 1.5 * step, 0.5 * step)
    return torch.where(negative, -magnitude, magnitude)


def decode_mean(mean: Mean) -> Tensor:
    """A row for each block."""
    first, *others = (s * decode(term) for term, s in zip(mean.terms, mean.shares, strict=True))
    return sum(others, first).flatten(0, 1)


def pack_bits(bits: Tensor) -> Tensor:
    """Eight of the last dimension's truth values to a byte, the first in the lowest bit."""
    shifts = torch.arange(8, dtype=torch.uint8, device=bits.device)
    return (bits.unflatten(-1, (-1, 8)).byte() << shifts).sum(-1, dtype=torch.uint8)


def unpack_bits(packed: Tensor) -> Tensor:
    shifts = torch.arange(8, dtype=torch.uint8, device=packed.device)
    return (packed.unsqueeze(-1) >> shifts & 1).flatten(-2).bool()


def _likelihood_origin(posterior: Posterior) -> Tensor:
    """What to add to a block's energy to get its place in the likelihood table."""
    weight, energy = posterior.tables.weight, posterior.energy.int()
    top = energy.max()
    mean = _look_up(weight, top - energy).sum() // len(energy)
    return (weight > mean).sum() + p.BELOW_MEAN - top


def log_rate_in(two_bytes: Tensor) -> Tensor:
    return two_bytes.clone().view(torch.int16).int()


def _total(received: Tensor, lengths: Tensor, rule: UpdateRule) -> tuple[Tensor, Tensor]:
    """N times the replicas' mean, and the factor by which the owner cuts it back.

    Under a short stride that is at least the stride, and such that x would move no further than
    the RMS of the replicas' own codes.
    """
    codes = decode(received) * _inside(lengths)
    total = codes.sum(0)
    allowed = len(received) * codes.square().sum((0, 2)) / rule.shared_gain**2
    cut = (allowed / total.square().sum(1).clamp(min=wire.TINY)).sqrt()
    cut = (cut * wire.CUT_LEVELS).floor() / wire.CUT_LEVELS
    return total, cut.clamp(rule.stride, 1).unsqueeze(1)


def encode_values(values: Tensor, lengths: Tensor, like: Tensor) -> Tensor:
    """A record for each row, as long as those of `like`."""
    scale = scale_of(values.square().sum(1) / lengths).unsqueeze(1)
    step = wire.step_table(values.device)[scale.long()]
    records = torch.cat([scale, pack_bits(values < 0), pack_bits(values.abs() > step)], 1)
    return records[:, : like.shape[-1]]


def _look_up(table: Tensor, index: Tensor) -> Tensor:
    return table.index_select(0, index.clamp(0, len(table) - 1))


def _inside(lengths: Tensor) -> Tensor:
    return torch.arange(BLOCK, device=lengths.device) < lengths.unsqueeze(1)


def _read(blocks: Blocks, local: LocalWeights) -> Tensor:
    return _stack(blocks, [local.read(index) for index in range(len(local.views))])


def _stack(blocks: Blocks, tensors: Tensor | Sequence[Tensor]) -> Tensor:
    """A row for each block, from the model's tensors or from one that has all their values."""
    parts = tensors.split(blocks.sizes) if isinstance(tensors, Tensor) else tensors
    return torch.cat(list(map(as_blocks, parts, blocks.widths)))


def _unstack(blocks: Blocks, rows: Tensor) -> list[Tensor]:
    return list(map(as_flat, rows.split(blocks.counts), blocks.sizes, blocks.widths))


def _put(blocks: Blocks, flat: Tensor, chosen: Tensor, values: Tensor) -> None:
    rows = _stack(blocks, flat).index_copy_(0, chosen, values.to(flat.dtype))
    torch.cat(_unstack(blocks, rows), out=flat)
