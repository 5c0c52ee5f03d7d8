"""The mean of the sites' residuals or weights."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gsbp_ray.compression.blocks import Blocks, as_blocks, as_flat
from gsbp_ray.compression.gsbp.kernels import cpu, reference, wire
from gsbp_ray.compression.gsbp.kernels.arguments import RoundingError
from gsbp_ray.compression.gsbp.shared_state import copy_start
from gsbp_ray.compression.replica.buffers import is_running_statistic
from gsbp_ray.exchange.hub.server.resources import Memory, on_all_cores
from gsbp_ray.exchange.hub.state import Tensors, buffers_in, name_weights, weights_in
from gsbp_ray.transport.tensor_files import LazyTensors

_PAYBACK = 0.25


class Reducer:
    """Encodes the sites' mean, and keeps what that loses for each block's next round."""

    def __init__(self, blocks: Blocks, memory: Memory | None = None) -> None:
        self._blocks, self._zeros = blocks, (memory or Memory()).zeros
        self.error = RoundingError(
            self._zeros(blocks.size, torch.int8), self._zeros(blocks.count, torch.uint8)
        )
        self._unsent: Tensor | None = None

    def follow_drifts(self) -> None:
        """The sites' drifts start from zero now.

        They learn from the rounded mean, so they sum to what the rounding has held back, and not
        to zero. That slows all sites, and a share of it in each later mean makes up for that.
        """
        if self._unsent is None:
            self._unsent = self._zeros(self._blocks.size, torch.bfloat16)
        else:
            self._unsent.zero_()

    def mean(self, drawn: Tensor, terms: Sequence[tuple[Tensor, float]], bits: int) -> Tensor:
        """The records of the sum of `terms`, which are records with their weights."""
        mean = torch.empty(1, len(drawn), wire.record_size(bits), dtype=torch.uint8)

        def reduce(part: slice) -> None:
            own = [(records[0, part], weight) for records, weight in terms]
            errors = self.error, self._unsent, _PAYBACK
            cpu.reduce_weighted(self._blocks, drawn[part], own, mean[:, part], *errors)

        on_all_cores(reduce, len(drawn))
        return mean

    def forget(self, indices: Sequence[int] | None = None) -> None:
        """The error of these tensors, or of all."""
        scales = self.error.scales
        for part in [scales] if indices is None else self._of(scales, indices):
            part.fill_(wire.ZERO)

    def take_over(self, earlier: "Reducer") -> None:
        """Of a run that has since gained tensors."""
        for source, target in zip(earlier.error, self.error, strict=True):
            copy_start(source, target)

    def load_exact(self, error: Tensor) -> None:
        """From fp32, as a folder of format 1 has it."""
        blocks, steps = self._blocks, wire.step_table(error.device)
        counts, scales = (
            self.error.counts.split(blocks.sizes),
            self.error.scales.split(blocks.counts),
        )
        for index, values in enumerate(error.split(blocks.sizes)):
            rows = as_blocks(values, width := blocks.widths[index])
            scales[index].copy_(reference.scale_of(rows.square().mean(1)))
            units = steps[scales[index].long(), None] / wire.ERROR_UNITS
            rounded = (rows / units).nan_to_num(0, 0, 0).round().clamp(-127, 127)
            counts[index].copy_(as_flat(rounded, len(values), width))

    def _of(self, scales: Tensor, indices: Sequence[int]) -> list[Tensor]:
        parts = scales.split(self._blocks.counts)
        return [parts[index] for index in indices]


class FinalWeights(NamedTuple):
    """One site's answer to the last call."""

    tensors: Tensors
    edited: list[int]
    weight: float


def exact_mean(sites: Sequence[FinalWeights]) -> Tensors:
    """Of a tensor that some have edited, the mean of those. The first site leads the run."""
    each: list[Mapping[int, Tensor]] = [weights_in(site.tensors) for site in sites]

    def mean_of(index: int) -> Tensor:
        editors = [place for place, site in enumerate(sites) if index in site.edited]
        # The mean of two masked tensors has fewer zeros than either.
        if any(not torch.equal(each[p][index] == 0, each[editors[0]][index] == 0) for p in editors):
            editors = editors[:1]
        chosen = editors or range(len(sites))
        return _weighted([(each[place], sites[place].weight) for place in chosen], index)

    given = [(buffers_in(site.tensors), site.weight) for site in sites]
    buffers = dict(given[0][0])
    for name in filter(is_running_statistic, buffers):
        if finite := [term for term in given if term[0][name].isfinite().all()]:
            buffers[name] = _weighted(finite, name).to(buffers[name].dtype)
    return name_weights(LazyTensors.of(each[0], mean_of), buffers)


def _weighted(terms: Sequence[tuple[Mapping, float]], key: int | str) -> Tensor:
    """As a running mean, which leaves equal values exactly as they are."""
    (first, total), *others = terms
    mean = first[key].to(torch.float32, copy=True)
    for tensors, weight in others:
        total += weight
        mean.lerp_(tensors[key].float(), weight / total)
    return mean
