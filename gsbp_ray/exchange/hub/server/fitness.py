"""Which sites' updates are not fit to be in the mean. It must hold for sparse ones too."""

import statistics
from collections import deque
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from gsbp_ray.compression.gsbp.kernels import wire

# An update is left out if it is so many times larger than the others' and the recent ones.
WILD_FACTOR = 100
_REMEMBERED_ROUNDS = 50
# An optimizer like Adam moves a weight by about its rate in a step, and a block waits some steps.
_MOST_RATES = 30
# How far apart the first gradients may be. Processors differ, and rounds land in between.
_SAME_GRADIENTS = 0.002, 0.05, 0.05


def size_of(records: Tensor) -> float:
    """The RMS of their largest block, since most may have no update. NaN if any is not finite."""
    largest = int(records[0, :, 0].max())
    step = wire.step_table(torch.device("cpu"))[largest]
    return float("nan") if largest == wire.NON_FINITE else float(step)


def harmless_size(weights: Tensor, peak_rate: float, is_normalized: bool) -> float:
    """Up to this, an update is no sign of divergence, however little the other sites have moved."""
    sample = weights[:: len(weights) // 2**16 + 1]
    return max(float(sample.square().mean().sqrt()), _MOST_RATES * peak_rate * is_normalized)


def are_copies(first: Sequence[Sequence[float]], second: Sequence[Sequence[float]]) -> bool:
    """Whether these sketches of two sites' first gradients came from the same batches."""
    pairs = zip(map(torch.tensor, first), map(torch.tensor, second), _SAME_GRADIENTS, strict=True)
    return all(torch.dist(ours, theirs) < bound * ours.norm() for ours, theirs, bound in pairs)


class Outliers:
    """The sizes of recent updates, against which a new one is judged."""

    def __init__(self) -> None:
        self._recent: deque[tuple[float, float]] = deque(maxlen=_REMEMBERED_ROUNDS)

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
