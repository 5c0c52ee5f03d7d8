"""Finds out whether the replicas' data differ, from a few values of their gradients."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from gsbp_ray.compression.replica.parameters import Parameters, flat_view, to_host

# A check comes after the first window, and then at four times as many steps.
WINDOW, LONGEST_GAP = 16, 1024
# Between what a replica's gradient has beyond the mean, in the two halves of a window. Samples
# that are drawn alike give about 0, and classes that are divided among the replicas about 0.9.
LEAST_CORRELATION, SURE_CORRELATION = 0.3, 0.7
RESCALE_EVERY = 100
SAMPLE_SHAPE = 2, (_TENSORS := 8), (_VALUES := 128)


class Survey(NamedTuple):
    """When the replicas next compare samples of their gradients, and what they have found so far.

    Until their data prove to differ, that is the check. From then on it measures the gradients'
    sizes, by which the drift is learned.
    """

    due: int = WINDOW
    is_suspected: bool = False
    data_differ: bool = False

    def after_check(self, step: int, samples: Tensor) -> "Survey":
        """A weak sign must show in two windows running, so that chance seldom decides."""
        samples = samples.cpu().double()
        early, late = (samples - samples.mean(0)).permute(1, 2, 0, 3).flatten(2)
        correlation = ((early * late).sum(1) / early.norm(dim=1) / late.norm(dim=1)).nanmean()
        if not correlation > LEAST_CORRELATION:
            return Survey(step + min(3 * step, LONGEST_GAP))
        is_sure = self.is_suspected or correlation > SURE_CORRELATION
        return Survey(step + 1, True, True) if is_sure else Survey(step + WINDOW, True)

    def after_measuring(self, step: int, ratio: float) -> "Survey":
        """Its bytes are a fixed share of the steps' at any ratio."""
        return self._replace(due=step + min(step, round(RESCALE_EVERY * max(ratio / 100, 1))))


class GradientSample:
    """The mean of a few values of a replica's gradient, in each half of a window of steps."""

    def __init__(self, first_step: int, device: torch.device) -> None:
        self._first_step, self._counts = first_step, [0, 0]
        self._sums = torch.zeros(SAMPLE_SHAPE, dtype=torch.float32, device=device)
        self.is_complete = False

    def add(self, step: int, parameters: Parameters) -> None:
        place, sizes = step - self._first_step, parameters.whole_sizes
        half = int(place >= WINDOW // 2)
        watched = sorted({i * (len(sizes) - 1) // (_TENSORS - 1) for i in range(_TENSORS)})
        rows = dict(zip(watched, self._sums[half], strict=False))
        for index, (tensor, start, _) in enumerate(parameters.spans):
            if tensor in rows and (gradient := parameters.gradient(index)) is not None:
                # An odd stride, or it would keep to one column of a matrix.
                stride = -(-sizes[tensor] // _VALUES) | 1
                sample = flat_view(gradient)[-start % stride :: stride]
                rows[tensor][-(-start // stride) :][: len(sample)] += sample.nan_to_num(0, 0, 0)
        self._counts[half] += 1
        self.is_complete = place >= WINDOW - 1

    def means(self) -> Tensor:
        return torch.stack([s / max(n, 1) for s, n in zip(self._sums, self._counts, strict=True)])

    def state_dict(self) -> dict[str, Any]:
        window = self._first_step, *self._counts, self.is_complete
        return {"sums": to_host(self._sums), "window": window}

    @classmethod
    def load(cls, state: dict[str, Any], device: torch.device) -> "GradientSample":
        first_step, *counts, is_complete = state["window"]
        sample = cls(first_step, device)
        sample._sums.copy_(state["sums"])
        sample._counts, sample.is_complete = counts, is_complete
        return sample
