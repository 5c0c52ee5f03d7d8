"""Corrects replicas whose data differ, so that each no longer pulls towards its own optimum.

A replica's *drift* is the part of its gradient that the others lack. It is learned from the rounds,
and taken off each gradient before the optimizer sees that. See docs/algorithm.md.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from gsbp_ray.compression.blocks import BLOCK
from gsbp_ray.compression.gsbp.data_check import WINDOW, GradientSample, Survey
from gsbp_ray.compression.gsbp.kernels.arguments import DriftUpdate
from gsbp_ray.compression.gsbp.shared_state import SharedState, copy_start
from gsbp_ray.compression.gsbp.update_rule import UpdateRule
from gsbp_ray.compression.replica.gradients import start_gradient
from gsbp_ray.compression.replica.parameters import Parameters, flat_view, to_host

GAIN = 0.45  # the share of a block's excess that is learned from one of its landings to the next
SHORTEST_CYCLE = 4  # in steps: learning any faster would outrun the optimizer's momentum


def scales_from(mean_of_sizes: Tensor) -> Tensor:
    """For each block, the gradient that would move it by the learning rate in a step.

    Where a replica does not train a block, that is 0, and no drift is learned.
    """
    return mean_of_sizes.float().sqrt_().nan_to_num_(0, 0, 0).bfloat16()


class Drift:
    """One replica's drift, which has no buffer and no effect until the data prove to differ."""

    def __init__(self, shared: SharedState, optimizer: Optimizer) -> None:
        self._shared, self._optimizer, self.survey = shared, optimizer, Survey()
        self._drift: Tensor | None = None
        self._scales: Tensor | None = None
        self._corrected: list[int] = []  # the tensors that some replica has a dense gradient for
        # For the survey that is due: before the verdict the one, and after it the other.
        self._sample: GradientSample | None = None
        self._squares: Tensor | None = None

    def needs_gradients(self, step: int) -> bool:
        is_in_window = step > self.survey.due - WINDOW and not self.has_sample
        return self.survey.data_differ or is_in_window

    def correct(self, step: int, parameters: Parameters) -> None:
        """Take the drift off the gradients, which are free of any loss scale, and sample them."""
        blocks = self._shared.blocks
        if self._drift is None:
            self._sample = self._sample or GradientSample(step, blocks.device)
            self._sample.add(step, parameters)
            return
        gradients: list[Tensor | None] = [None] * len(parameters.tensors)
        for index in self._corrected:
            # A replica that has no gradient must apply its drift too, or they would not cancel.
            start_gradient(parameters.tensors[index])
            gradients[index] = parameters.gradient(index)
        self._shared.kernels.correct(blocks, self._drift, gradients)
        if step >= self.survey.due and self._squares is None:
            self._squares = self._drift.new_zeros(blocks.count, dtype=torch.float32)
            parts = zip(self._squares.split(blocks.counts), blocks.widths, strict=True)
            for index, (squares, width) in enumerate(parts):
                if (gradient := parameters.gradient(index)) is not None:
                    _write_mean_squares(
                        flat_view(gradient).view(-1, width or gradient.numel()), squares
                    )

    @property
    def has_sample(self) -> bool:
        return self._squares is not None or bool(self._sample and self._sample.is_complete)

    def sample(self, parameters: Sequence[Tensor], rule: UpdateRule) -> Tensor:
        """This replica's part in the survey. Once the data differ, that is for `scales_from`."""
        blocks = self._shared.blocks
        if not self.survey.data_differ:
            return (self._sample or GradientSample(0, blocks.device)).means()
        squares = torch.zeros(blocks.count, dtype=torch.float32, device=blocks.device)
        if self._squares is not None:
            copy_start(self._squares, squares)
        sizes = rule.step_sizes(self._optimizer)
        for part, parameter in zip(squares.split(blocks.counts), parameters, strict=True):
            size, is_normalized = sizes.get(parameter, (torch.nan, True))
            part.copy_(part if is_normalized else part.any()).mul_(size and size**-2)
        return squares.bfloat16()

    def adopt(self, survey: Survey, scales: Tensor | None = None) -> None:
        """What the replicas have found together."""
        blocks = self._shared.blocks
        if survey != self.survey:
            self.survey, self._sample, self._squares = survey, None, None
        if survey.data_differ and self._drift is None:
            self._drift = torch.zeros(blocks.size, dtype=torch.bfloat16, device=blocks.device)
        if scales is not None:
            self._scales = copy_start(scales, torch.zeros(blocks.count, device=blocks.device))
            used = torch.stack([part.any() for part in self._scales.split(blocks.counts)])
            self._corrected = sorted({*self._corrected, *used.nonzero().flatten().tolist()})

    def update(
        self, rule: UpdateRule, share: float, span: int, delay: int, rate: Tensor, weight: float = 1
    ) -> DriftUpdate | None:
        """How to learn from a round with that `share` of the blocks and `span` steps' bytes."""
        if self._drift is None or self._scales is None:
            return None
        cycle = max(span / share, SHORTEST_CYCLE)
        # A round's rate has the root of its span in it.
        gain = GAIN * rule.overshoot / (cycle + delay) * span**0.5
        return DriftUpdate(self._drift, self._scales, gain, rate, float(weight))

    def forget(self, indices: Iterable[int] | None = None) -> None:
        """That of these tensors, or of all. All replicas must, so that the sum stays zero."""
        if self._drift is not None:
            parts = self._drift.split(self._shared.blocks.sizes)
            for part in [self._drift] if indices is None else map(parts.__getitem__, indices):
                part.zero_()

    def resize(self) -> None:
        """After the shared state has gained tensors."""
        blocks = self._shared.blocks
        if self._drift is not None:
            self._drift = copy_start(self._drift, self._drift.new_zeros(blocks.size))
        self.adopt(self.survey, self._scales)

    def state_dict(self) -> dict[str, Any]:
        tensors = {"drift": self._drift, "scales": self._scales, "squares": self._squares}
        return {
            "survey": tuple(self.survey),
            "sample": self._sample and self._sample.state_dict(),
            "corrected": tuple(self._corrected),
            **{name: None if t is None else to_host(t) for name, t in tensors.items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        device = self._shared.blocks.device
        self._drift = self._scales = None
        self._corrected = list(state["corrected"])
        self.adopt(Survey(*state["survey"]), state["scales"])
        if self._drift is not None:
            self._drift.copy_(state["drift"])
        self._sample = state["sample"] and GradientSample.load(state["sample"], device)
        self._squares = None if state["squares"] is None else state["squares"].to(device)


def _write_mean_squares(rows: Tensor, squares: Tensor) -> None:
    """Of each block of a gradient's rows, without a temporary of its size."""
    whole, squares = rows.shape[1] // BLOCK, squares.view(len(rows), -1)
    squares[:, :whole] = rows[:, : whole * BLOCK].unflatten(1, (whole, BLOCK)).norm(dim=2)
    squares[:, whole:] = rows[:, whole * BLOCK :].norm(dim=1, keepdim=True)
    squares.square_().div_(BLOCK).nan_to_num_(0, 0, 0)
