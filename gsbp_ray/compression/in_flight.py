"""An exchange that has been sent and has not landed yet, and how it is saved."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gsbp_ray.collective.transport import Wait
from gsbp_ray.compression.block_exchange import Message


def _arrived() -> None:
    pass


@dataclass
class InFlight:
    message: Message
    loaded: Tensor | None = None  # the weights that the script loaded just before this step
    reports: Tensor | None = None  # each replica's timings, where `auto` reviews its setting
    obsolete: bool = False  # only the posterior learns from it
    wait: Wait = _arrived

    def state_dict(self) -> dict[str, Any]:
        """Once it has arrived."""
        rest = {"loaded": self.loaded, "reports": self.reports, "obsolete": self.obsolete}
        return _copied(vars(self.message) | rest, torch.device("cpu"))

    @classmethod
    def load(cls, state: dict[str, Any], device: torch.device) -> "InFlight":
        fields = _copied(state, device)
        rest = {name: fields.pop(name) for name in ("loaded", "reports", "obsolete")}
        return cls(Message(**fields), **rest)


def _copied(fields: dict[str, Any], device: torch.device) -> dict[str, Any]:
    return {
        name: value.to(device, copy=True) if isinstance(value, Tensor) else value
        for name, value in fields.items()
    }
