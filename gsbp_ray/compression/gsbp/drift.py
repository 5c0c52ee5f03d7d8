"""Corrects replicas whose data differ, so that each no longer pulls towards its own optimum.

A replica's *drift* is the part of its gradient that the others lack. It is learned from the rounds,
and taken off each gradient before the optimizer sees that. See docs/algorithm.md.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from gsbp_ray.compression.gsbp.codec import Codec
from gsbp_ray.compression.gsbp.data_check import DataCheck
from gsbp_ray.compression.gsbp.kernels.wire import BLOCK
from gsbp_ray.compression.method import Setup
from gsbp_ray.compression.replica.gradients import flat_gradient, start_gradient
from gsbp_ray.compression.replica.parameters import to_host
from gsbp_ray.compression.rounds.round import Round
from gsbp_ray.transport.channel import Channel

GAIN = 0.3  # the share of a block's excess that is learned from one of its landings to the next
SHORTEST_CYCLE = 4  # in steps: learning any faster would outrun the optimizer's momentum
RESCALE_EVERY = 100


class Drift:
    """It holds no buffer and changes nothing until the data prove to differ."""

    def __init__(self, setup: Setup, codec: Codec) -> None:
        self._setup, self._codec = setup, codec
        self._check = DataCheck(len(setup.sizes), setup.device)
        # For each block: its drift; the gradient that would move it by the learning rate in a
        # step; and this replica's mean square of its last gradient.
        self._tensors: dict[str, Tensor] = {}
        self._corrected: list[int] = []  # the tensors that some replica has a dense gradient for

    def needs_gradients(self, step: int) -> bool:
        return bool(self._tensors) or self._check.is_watching(step)

    def correct(self, step: int, parameters: Sequence[Tensor]) -> None:
        """Their gradients are free of any loss scale."""
        if not self._tensors:
            self._check.watch(step, [flat_gradient(parameter) for parameter in parameters])
            return
        drifts = self._by_tensor("drift")
        for index in self._corrected:
            # A replica that has no gradient must apply its drift too, or they would not cancel.
            start_gradient(parameters[index])
            if (gradient := flat_gradient(parameters[index])) is not None:
                gradient -= drifts[index].flatten()[: len(gradient)]
        if self.is_due(step):
            for squares, parameter in zip(self._by_tensor("squares"), parameters, strict=True):
                squares.copy_(_mean_squares(flat_gradient(parameter)))

    def is_due(self, step: int) -> bool:
        return step >= self._check.due

    def review(self, step: int, parameters: Sequence[Tensor], channel: Channel) -> None:
        """All replicas call it once it is due."""
        if self._tensors:
            self._rescale(parameters, channel)
            self._check.due = step + min(step, RESCALE_EVERY)
        elif self._check.finds_difference(step, channel):
            blocks = torch.zeros(
                self._codec.blocks.count, BLOCK, dtype=torch.float32, device=self._setup.device
            )
            self._tensors = {"drift": blocks} | {
                n: blocks[:, 0].clone() for n in ("scales", "squares")
            }
            self._check.due = step + 1

    def learn(self, round_: Round) -> None:
        """Every factor is the same on all replicas, so their drifts keep summing to zero."""
        if not self._corrected:
            return
        codec, drawn = self._codec, round_.notes["drawn"]
        cycle = max(round_.span * codec.blocks.count / len(drawn), SHORTEST_CYCLE)
        gain = GAIN * codec.rule.overshoot / (cycle + codec.plan.delay) / codec.rate_of(round_)
        learned = codec.excess(round_).mul_(gain * self._tensors["scales"][drawn, None])
        self._tensors["drift"].index_add_(0, drawn, learned)

    def forget(self) -> None:
        """For replicas that have all loaded the drift of one."""
        if self._tensors:
            self._tensors["drift"].zero_()

    def state_dict(self) -> dict[str, Any]:
        return {
            "check": self._check.state_dict(),
            "tensors": {name: to_host(tensor) for name, tensor in self._tensors.items()},
            "corrected": tuple(self._corrected),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._check.load_state_dict(state["check"])
        device = self._setup.device
        self._tensors = {name: t.to(device, copy=True) for name, t in state["tensors"].items()}
        self._corrected = list(state["corrected"])

    def _rescale(self, parameters: Sequence[Tensor], channel: Channel) -> None:
        assert self._setup.optimizer is not None
        sizes = self._codec.rule.step_sizes(self._setup.optimizer)
        for squares, parameter in zip(self._by_tensor("squares"), parameters, strict=True):
            size, is_normalized = sizes[parameter]
            squares.copy_(squares if is_normalized else squares.any()).mul_(size and size**-2)
        mean = channel.all_reduce(self._tensors["squares"]).div_(channel.world_size)
        torch.sqrt(mean, out=self._tensors["scales"])
        used = torch.stack([scales.any() for scales in self._by_tensor("scales")])
        self._corrected = sorted({*self._corrected, *used.nonzero().flatten().tolist()})
        mean.zero_()

    def _by_tensor(self, name: str) -> Sequence[Tensor]:
        return self._tensors[name].split(self._codec.blocks.counts)


def _mean_squares(gradient: Tensor | None) -> Tensor:
    if gradient is None:
        return torch.zeros(())
    blocks = pad(gradient.float(), (0, -len(gradient) % BLOCK)).view(-1, BLOCK)
    return blocks.square().mean(1).nan_to_num(0, 0, 0)
