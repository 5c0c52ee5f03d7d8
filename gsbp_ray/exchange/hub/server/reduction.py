"""The mean of the sites' residuals or weights."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gsbp_ray.compression.blocks import Blocks
from gsbp_ray.compression.gsbp.kernels import cpu, wire
from gsbp_ray.compression.replica.buffers import is_running_statistic
from gsbp_ray.exchange.hub.state import Tensors, buffers_in, name_weights, weights_in

_PAYBACK = 0.25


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
