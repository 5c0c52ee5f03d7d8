"""The kernels in plain torch: their definition, their test oracle, and the path for other devices.

`drawn` lists block numbers in rising order. `records` is uint8 (owners, share, 17 or 9): owner
i has the blocks `drawn[i * share : (i + 1) * share]`. `draw` and `learn` never wait for the
device, and `reduce` touches no weights, so it can run beside a step.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from gsbp_ray.compression.gsbp.kernels import posterior as p
from gsbp_ray.compression.gsbp.kernels import wire
from gsbp_ray.compression.gsbp.kernels.blocks import FIRST_BLOCK, SIZE, Blocks, Momentum
from gsbp_ray.compression.gsbp.kernels.posterior import Posterior
from gsbp_ray.compression.gsbp.update_rule import UpdateRule


def draw(posterior: Posterior, count: int, salt: int) -> Tensor:
    """Age every block, and take the `count` largest keys. Of equal keys the first wins."""
    tables, age = posterior.tables, posterior.age.add_(1)
    block = torch.arange(len(age), device=age.device)
    mixed = (block + salt) * p.MIX_1 & p.LOW_32
    mixed = (mixed ^ mixed >> 15) * p.MIX_2 & p.LOW_32
    keys = (
        _look_up(tables.likelihood, likelihood_origin(posterior) + posterior.energy.int())
        + _look_up(tables.prior, age)
        + tables.noise[mixed >> 32 - p.NOISE_BITS]
    )
    overdue = posterior.overdue_key + age.clamp(max=len(tables.prior) - 1)
    keys = torch.where(age >= posterior.overdue_age, overdue, keys) * (age > 0)
    return (keys.long() * len(keys) - block).topk(count, sorted=False).indices.sort().values


def likelihood_origin(posterior: Posterior) -> Tensor:
    """What to add to a block's energy to get its place in the likelihood table."""
    weight, energy = posterior.tables.weight, posterior.energy.int()
    top = energy.max()
    mean = _look_up(weight, top - energy).sum() // len(energy)
    return (weight > mean).sum() + p.BELOW_MEAN - top


def learn(posterior: Posterior, drawn: Tensor, records: Tensor, rate: Tensor) -> None:
    """energy = 0.7 energy + 0.3 (RMS / rate)^2 / age; then age = 0."""
    tables = posterior.tables
    kept = posterior.energy[drawn].int() + p.KEPT
    learned = tables.scale_energy[records[..., 0].flatten().long()] + p.LEARNED
    learned -= rate + _look_up(tables.log_age, posterior.age[drawn])
    energy = torch.maximum(kept, learned) + _look_up(tables.log_add, (kept - learned).abs())
    posterior.energy.index_copy_(0, drawn, energy.clamp(min=p.NO_ENERGY).short())
    posterior.age.index_fill_(0, drawn, 0)


def encode(blocks: Blocks, drawn: Tensor, records: Tensor) -> None:
    """Write x - w of the drawn blocks into `records`."""
    residual = _stack(blocks.shared)[drawn] - _stack(blocks.local)[drawn]
    records.copy_(_encode(residual, _lengths(blocks, drawn), records).view_as(records))


def reduce(
    blocks: Blocks, owned: Tensor, received: Tensor, reduced: Tensor, rule: UpdateRule
) -> None:
    """Encode the replicas' mean m as r, into `reduced`."""
    lengths = _lengths(blocks, owned)
    reduced.copy_(_encode(_total(received, lengths, rule) / len(received), lengths, reduced))


def feed_back(
    blocks: Blocks, owned: Tensor, received: Tensor, reduced: Tensor, rule: UpdateRule
) -> None:
    """The owner keeps what `reduce` lost, as error feedback: w -= β N (m - r)."""
    total = _total(received, _lengths(blocks, owned), rule)
    _add(blocks.local, owned, rule.overshoot * (len(received) * decode(reduced) - total))


def apply(
    blocks: Blocks, drawn: Tensor, sent: Tensor, terms: Tensor, outer: Momentum, rule: UpdateRule
) -> None:
    """u = μ u + k r, move = k r + μ u, x -= move and w += β q - move.

    r is the mean of the one or two `terms`, each of which is shaped like `sent`. β is the
    overshoot, k the shared gain, and μ the outer momentum; where that is 0, `outer` is left alone.
    A block that is cooling down after a restart has μ = 0 and β = k = 1.
    """
    mean = decode(terms).flatten(1, 2).sum(0) / len(terms)
    is_plain = torch.zeros(len(drawn), 1, dtype=torch.bool, device=drawn.device)
    if rule.cooldown:
        # A count of signs is the same on any processor.
        u = outer.velocity[drawn]
        agreement = (u + 2 * mean).sign() * u.sign() * _inside(_lengths(blocks, drawn))
        restarts = agreement.sum(1) <= -rule.restart_margin
        left = torch.where(restarts, rule.cooldown, (outer.cooldown[drawn] - 1).clamp(min=0))
        outer.cooldown[drawn], is_plain = left, left[:, None] > 0
    q = torch.where(is_plain, 1, rule.overshoot) * decode(sent).flatten(0, 1)
    move = torch.where(is_plain, 1, rule.shared_gain) * mean
    if rule.outer_momentum:
        momentum = torch.where(is_plain, 0, rule.outer_momentum)
        outer.velocity[drawn] = momentum * outer.velocity[drawn] + move
        move += momentum * outer.velocity[drawn]
    _add(blocks.shared, drawn, -move)
    _add(blocks.local, drawn, q - move)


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


def pack_bits(bits: Tensor) -> Tensor:
    """Eight of the last dimension's truth values to a byte, the first in the lowest bit."""
    shifts = torch.arange(8, dtype=torch.uint8, device=bits.device)
    return (bits.unflatten(-1, (-1, 8)).byte() << shifts).sum(-1, dtype=torch.uint8)


def unpack_bits(packed: Tensor) -> Tensor:
    shifts = torch.arange(8, dtype=torch.uint8, device=packed.device)
    return (packed.unsqueeze(-1) >> shifts & 1).flatten(-2).bool()


def _total(received: Tensor, lengths: Tensor, rule: UpdateRule) -> Tensor:
    """N times the replicas' mean.

    Under a short stride it is cut back, by at most the stride, until x would move no further than
    the RMS of the replicas' own codes.
    """
    codes = decode(received) * _inside(lengths)
    total = codes.sum(0)
    allowed = len(received) * codes.square().sum((0, 2)) / rule.shared_gain**2
    cut = (allowed / total.square().sum(1).clamp(min=wire.TINY)).sqrt()
    cut = (cut * wire.CUT_LEVELS).floor() / wire.CUT_LEVELS
    return total * cut.clamp(rule.stride, 1).unsqueeze(1)


def _encode(values: Tensor, lengths: Tensor, like: Tensor) -> Tensor:
    scale = scale_of(values.square().sum(1) / lengths).unsqueeze(1)
    step = wire.step_table(values.device)[scale.long()]
    records = torch.cat([scale, pack_bits(values < 0), pack_bits(values.abs() > step)], 1)
    return records[:, : like.shape[-1]]


def _look_up(table: Tensor, index: Tensor) -> Tensor:
    return table.index_select(0, index.clamp(0, len(table) - 1))


def _lengths(blocks: Blocks, chosen: Tensor) -> Tensor:
    rows = blocks.table[blocks.tensor_of[chosen]]
    return (rows[:, SIZE] - (chosen - rows[:, FIRST_BLOCK]) * wire.BLOCK).clamp(max=wire.BLOCK)


def _inside(lengths: Tensor) -> Tensor:
    return torch.arange(wire.BLOCK, device=lengths.device) < lengths.unsqueeze(1)


def _stack(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([pad(t, (0, -len(t) % wire.BLOCK)) for t in tensors]).view(-1, wire.BLOCK)


def _add(tensors: Sequence[Tensor], chosen: Tensor, values: Tensor) -> None:
    stacked = _stack(tensors).index_add_(0, chosen, values)
    parts = stacked.split([-(-len(tensor) // wire.BLOCK) for tensor in tensors])
    for tensor, part in zip(tensors, parts, strict=True):
        tensor.copy_(part.flatten()[: len(tensor)])
