"""Finds out whether the replicas' data differ, from a few values of their gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gsbp_ray.compression.replica.parameters import to_host
from gsbp_ray.transport.channel import Channel

# A check comes after the first window, and then at four times as many steps.
WINDOW, LONGEST_GAP = 16, 1024
# Between what a replica's gradient has beyond the mean, in the two halves of a window. Samples
# that are drawn alike give about 0, and classes that are divided among the replicas about 0.9.
LEAST_CORRELATION = 0.3
_TENSORS, _VALUES = 8, 128


class DataCheck:
    """Its verdict takes two windows running, so that chance seldom decides it."""

    def __init__(self, tensors: int, device: torch.device) -> None:
        self._watched = sorted({i * (tensors - 1) // (_TENSORS - 1) for i in range(_TENSORS)})
        self._sums = torch.zeros(2, len(self._watched), _VALUES, dtype=torch.float32, device=device)
        self.due, self._is_suspected = WINDOW, False

    def is_watching(self, step: int) -> bool:
        return 0 <= self.due - step < WINDOW

    def watch(self, step: int, gradients: Sequence[Tensor | None]) -> None:
        half = self._sums[int(self.due - step < WINDOW // 2)]
        for sums, index in zip(half, self._watched, strict=True):
            if (gradient := gradients[index]) is not None:
                # An odd stride, or it would keep to one column of a matrix.
                sample = gradient[:: -(-len(gradient) // _VALUES) | 1]
                sums[: len(sample)] += sample.nan_to_num(0, 0, 0)

    def finds_difference(self, step: int, channel: Channel) -> bool:
        """All replicas call it once it is due, and get the same answer."""
        sums = channel.all_gather(self._sums).cpu().double()
        self._sums.zero_()
        early, late = (sums - sums.mean(0)).permute(1, 2, 0, 3).flatten(2)
        correlation = ((early * late).sum(1) / early.norm(dim=1) / late.norm(dim=1)).nanmean()
        was_suspected, self._is_suspected = (
            self._is_suspected,
            bool(correlation > LEAST_CORRELATION),
        )
        self.due = step + (WINDOW if self._is_suspected else min(3 * step, LONGEST_GAP))
        return was_suspected and self._is_suspected

    def state_dict(self) -> dict[str, Any]:
        return {"sums": to_host(self._sums), "due": self.due, "is_suspected": self._is_suspected}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._sums.copy_(state["sums"])
        self.due, self._is_suspected = state["due"], state["is_suspected"]
