"""One exchange between the replicas, from its encoding to its landing."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gsbp_ray.compression.checks.status import HEADER_BYTES
from gsbp_ray.transport.base import Arrival, RoundLink
from gsbp_ray.transport.channel import Channel


class Layout(NamedTuple):
    """A payload is one row for all replicas, or a row for each, which that one reduces."""

    rows: int
    row_bytes: int

    @classmethod
    def in_shares(cls, replicas: int, share_bytes: int) -> "Layout":
        """Two replicas swap all their shares instead: the same bytes, in one trip."""
        return cls(1, 2 * share_bytes) if replicas == 2 else cls(replicas, share_bytes)

    def bytes_sent(self, replicas: int) -> int:
        """By each replica."""
        return (replicas - 1) * (HEADER_BYTES + self.row_bytes * (1 + (self.rows > 1)))


@dataclass
class Round:
    """A round as one replica of a process group has it."""

    step: int  # at whose end it starts, counted from 1
    span: int  # the steps whose bytes it carries
    lands_at: int
    sent: Tensor  # each row is a header and a payload
    notes: dict[str, Any] = field(default_factory=dict)  # the method's tensors and plain values
    wait: Callable[[], Arrival] = field(init=False)

    @classmethod
    def blank(
        cls, layout: Layout, device: torch.device, step: int, span: int = 1, delay: int = 0
    ) -> "Round":
        shape = layout.rows, HEADER_BYTES + layout.row_bytes
        return cls(step, span, step + delay, torch.zeros(shape, dtype=torch.uint8, device=device))

    @property
    def payload(self) -> Tensor:
        return self.sent[:, HEADER_BYTES:]

    @property
    def received(self) -> Tensor:
        """What each replica sent to this one, once that has arrived."""
        return self.wait().received[:, HEADER_BYTES:]

    @property
    def reduced(self) -> Tensor | None:
        """What each replica made of its share. None where the payload was one row."""
        return self.wait().reduced

    def start(
        self, link: RoundLink, counted_on: Channel, reduce: Callable[["Round", Tensor], Tensor]
    ) -> None:
        (rows, length), replicas = self.sent.shape, counted_on.world_size
        counted_on.group_bytes += replicas * Layout(rows, length - HEADER_BYTES).bytes_sent(
            replicas
        )
        # Not `self`, whose buffers would then be freed only by the collector of cycles.
        own = Round(self.step, self.span, self.lands_at, self.sent, self.notes)
        reduce_rows = partial(reduce, own) if rows > 1 else None
        self.wait = link.start(self.sent, reduce_rows, at_once=self.lands_at == self.step)

    def state_dict(self) -> dict[str, Any]:
        """It waits for the arrival."""
        own = {name: getattr(self, name) for name in ("step", "span", "lands_at", "sent", "notes")}
        return _copied(own | self.wait()._asdict(), torch.device("cpu"))

    @classmethod
    def load(cls, state: dict[str, Any], device: torch.device) -> "Round":
        fields = _copied(state, device)
        arrival = Arrival(fields.pop("received"), fields.pop("reduced"))
        loaded = cls(**fields)
        loaded.wait = lambda: arrival
        return loaded


def _copied(value: Any, device: torch.device) -> Any:
    if isinstance(value, dict):
        return {name: _copied(entry, device) for name, entry in value.items()}
    return value.to(device, copy=True) if isinstance(value, Tensor) else value
