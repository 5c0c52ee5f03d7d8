"""The mean of the sites' residuals or weights, and which of those are not fit to be in it."""

import statistics
from collections import deque
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gsbp_ray.compression.blocks import Blocks
from gsbp_ray.compression.gsbp.kernels import cpu, wire
from gsbp_ray.compression.replica.buffers import is_running_statistic
from gsbp_ray.exchange.hub.state import Tensors, buffers_in, name_weights, weights_in

# An update is left out if it is so many times larger than the others' and the recent ones.
WILD_FACTOR = 100
_REMEMBERED_ROUNDS = 50
_SAME_BYTES = 0.98  # different processors round a little differently
_PAYBACK = 0.25
_CPU = torch.device("cpu")


class Reducer:
    """Encodes the sites' mean, and keeps what that loses for each block's next round."""

    def __init__(self, blocks: Blocks) -> None:
        self._blocks = blocks
        self.error = torch.zeros(blocks.size)
        self._unsent: Tensor | None = None

    def follow_drifts(self) -> None:
        """The sites' drifts start from zero now.

        They learn from the rounded mean, so they sum to what the rounding has held back, and not
        to zero. That slows all sites, and a share of it in each later mean makes up for that.
        """
        self._unsent = torch.zeros_like(self.error)

    def mean(self, drawn: Tensor, terms: Sequence[tuple[Tensor, float]], bits: int) -> Tensor:
        """The records of the sum of `terms`, which are records with their weights."""
        mean = torch.empty(1, len(drawn), wire.record_size(bits), dtype=torch.uint8)
        received = torch.cat([mean[:0], *(records for records, _ in terms)])
        weights = torch.tensor([weight for _, weight in terms], dtype=torch.float32)
        errors = self.error, self._unsent, _PAYBACK
        cpu.reduce_weighted(self._blocks, drawn, received, weights, mean, *errors)
        return mean


def size_of(records: Tensor) -> float:
    """The RMS of their values; NaN if any is not finite."""
    counts = records[0, :, 0].bincount(minlength=256)
    if counts[wire.NON_FINITE]:
        return float("nan")
    return float((counts * wire.step_table(_CPU).square()).sum() / records.shape[1]) ** 0.5


def are_copies(first: Tensor, second: Tensor) -> bool:
    """Whether two sites' records came from the same gradients."""
    moved = (first[0, :, 0] > 0) | (second[0, :, 0] > 0)
    return bool((first[0, moved] == second[0, moved]).float().mean() >= _SAME_BYTES)


class Outliers:
    """The sizes of recent updates, against which a new one is judged."""

    def __init__(self) -> None:
        self._recent: deque[tuple[float, float]] = deque(maxlen=_REMEMBERED_ROUNDS)

    @property
    def has_seen_any(self) -> bool:
        return bool(self._recent)

    def among(self, sizes: Mapping[int, float], rate: float, has_company: bool) -> dict[int, float]:
        """Those of the finite `sizes` that are wild, each with how many times the usual it is."""
        wild, recent = {}, max((earlier for earlier, _ in self._recent), default=0)
        for incarnation, size in sizes.items():
            if others := [other for each, other in sizes.items() if each != incarnation and other]:
                usual = max(statistics.median_low(others), recent)
            elif has_company and len(self._recent) == _REMEMBERED_ROUNDS:
                highest_rate = max(earlier for _, earlier in self._recent)
                usual = recent * max(rate / highest_rate, 1) if highest_rate else 0
            else:
                continue
            if usual and size > WILD_FACTOR * usual:
                wild[incarnation] = size / usual
        return wild

    def remember(self, size: float, rate: float) -> None:
        self._recent.append((size, rate))


class FinalWeights(NamedTuple):
    """One site's answer to the last call."""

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
    given = [(buffers_in(site.tensors), site.weight) for site in sites]
    buffers = dict(given[0][0])
    for name in filter(is_running_statistic, buffers):
        terms = [(theirs[name], weight) for theirs, weight in given]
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
