"""The mean of the sites' residuals or weights, and which of those are not fit to be in it."""

import statistics
from collections import deque
from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from gsbp_ray.compression.gsbp.kernels import reference, wire
from gsbp_ray.compression.gsbp.kernels.blocks import Blocks
from gsbp_ray.compression.model.buffers import is_running_statistic
from gsbp_ray.compression.sites.shared_state import Tensors, buffers_in, name_weights, weights_in

# An update is left out if it is so many times larger than the others' and the recent ones.
WILD_FACTOR = 100
_REMEMBERED_ROUNDS = 50
_SAME_BYTES = 0.98  # different processors round a little differently
_CPU = torch.device("cpu")


class Reducer:
    """It keeps what its own encoding loses, for each block's next round."""

    def __init__(self, blocks: Blocks) -> None:
        self._blocks = blocks
        self.error = torch.zeros(blocks.count, wire.BLOCK)

    def mean(self, drawn: Tensor, terms: Sequence[tuple[Tensor, float]], bits: int) -> Tensor:
        """The records of the sum of `terms`, which are records with their weights."""
        total = self.error[drawn]
        for records, weight in terms:
            _add_decoded(total, records[0], weight)
        lengths = reference.lengths_of(self._blocks, drawn)
        short = (lengths < wire.BLOCK).nonzero().flatten()
        inside = reference.inside(lengths[short])
        total[short] *= inside
        mean = reference.encode_values(total, lengths, wire.record_size(bits))
        _add_decoded(total, mean, -1)
        total[short] *= inside
        self.error[drawn] = total
        return mean[None].contiguous()


def _add_decoded(total: Tensor, records: Tensor, weight: float) -> None:
    """As `reference.decode`, but by looking up eight values at a time."""
    codes = records[:, wire.SIGNS_AT : wire.LARGE_AT].int()
    if has_two_bits := records.shape[1] > wire.LARGE_AT:
        codes.add_(records[:, wire.LARGE_AT :], alpha=256)
    levels = _levels(has_two_bits).index_select(0, codes.flatten()).view_as(total)
    total.addcmul_(levels, wire.step_table(_CPU)[records[:, :1].long()], value=weight)


@cache
def _levels(has_two_bits: bool) -> Tensor:
    codes = torch.arange(2**16 if has_two_bits else 2**8)[:, None]
    signs = 1 - 2.0 * reference.unpack_bits((codes % 256).byte())
    large = reference.unpack_bits((codes // 256).byte())
    return signs * (0.5 + large if has_two_bits else wire.ONE_BIT_LEVEL)


def size_of(records: Tensor) -> float:
    """The RMS of their values; NaN if any is not finite."""
    scales = records[0, :, 0].long()
    if scales.max() == wire.NON_FINITE:
        return float("nan")
    return float(wire.step_table(_CPU)[scales].square().mean().sqrt())


def are_copies(first: Tensor, second: Tensor) -> bool:
    """Whether two sites' records came from the same gradients."""
    moved = (first[0, :, 0] > 0) | (second[0, :, 0] > 0)
    return bool((first[0, moved] == second[0, moved]).float().mean() >= _SAME_BYTES)


class Outliers:
    def __init__(self) -> None:
        self._recent: deque[tuple[float, float]] = deque(maxlen=_REMEMBERED_ROUNDS)

    @property
    def has_seen_any(self) -> bool:
        return bool(self._recent)

    def among(self, sizes: Mapping[int, float], rate: float, has_company: bool) -> dict[int, float]:
        """Those of the finite `sizes` that are wild, each with how many times the usual it is."""
        wild = {}
        for life, size in sizes.items():
            recent = max((earlier for earlier, _ in self._recent), default=0)
            if others := [other for each, other in sizes.items() if each != life and other]:
                usual = max(statistics.median_low(others), recent)
            elif has_company and len(self._recent) == _REMEMBERED_ROUNDS:
                highest_rate = max(earlier for _, earlier in self._recent)
                usual = recent * max(rate / highest_rate, 1) if highest_rate else 0
            else:
                continue
            if usual and size > WILD_FACTOR * usual:
                wild[life] = size / usual
        return wild

    def remember(self, size: float, rate: float) -> None:
        self._recent.append((size, rate))


class FinalWeights(NamedTuple):
    tensors: Tensors
    edited: list[int]
    weight: float


def exact_mean(sites: Sequence[FinalWeights]) -> Tensors:
    """Of a tensor that some have edited, the mean of those. The first site leads the run."""
    weights, each = {}, [weights_in(site.tensors) for site in sites]
    for index in each[0]:
        editors = [place for place, site in enumerate(sites) if index in site.edited]
        # The mean of two masked tensors has fewer zeros than either.
        if any(not torch.equal(each[p][index] == 0, each[editors[0]][index] == 0) for p in editors):
            editors = editors[:1]
        chosen = editors or range(len(sites))
        weights[index] = _weighted([(each[place][index], sites[place].weight) for place in chosen])
    buffers = buffers_in(sites[0].tensors)
    for name in filter(is_running_statistic, buffers):
        terms = [(buffers_in(site.tensors)[name], site.weight) for site in sites]
        if finite := [term for term in terms if term[0].isfinite().all()]:
            buffers[name] = _weighted(finite).to(buffers[name].dtype)
    return name_weights(weights, buffers)


def _weighted(terms: Sequence[tuple[Tensor, float]]) -> Tensor:
    """As a running mean, which leaves equal values exactly as they are."""
    (first, total), *others = terms
    mean = first.float()
    for tensor, weight in others:
        total += weight
        mean = mean.lerp(tensor.float(), weight / total)
    return mean
