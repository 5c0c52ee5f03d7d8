"""Finds the tensors that the script has changed between two steps, by any means."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gsbp_ray.compression.replica.parameters import Parameters


class Edits:
    """A write through `.data` leaves no mark on a tensor, so this reads all of its values.

    Its answers stay on the device, so that a GPU's host need not wait for them.
    """

    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters
        self._known: Tensor | None = None
        # Those that were edited since the replicas last made them equal.
        self.noted = torch.zeros(len(parameters.names), dtype=torch.bool, device=parameters.device)

    def remember(self) -> None:
        """The weights as they are now are our own doing."""
        self._known = self._parameters.checksums()

    def since_last_step(self) -> Tensor:
        if self._known is None:
            return torch.zeros_like(self.noted)
        return self._parameters.checksums() != self._known

    def note(self) -> None:
        self.noted |= self.since_last_step()

    def listed(self) -> list[bool]:
        """Which are edited, noted or not."""
        return (self.noted | self.since_last_step()).tolist()

    def load(self, edited: Sequence[bool]) -> None:
        self.noted.copy_(torch.tensor(edited))
        self.remember()
