"""Passes what a site's first worker has heard from the hub on to its other workers."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import msgspec
import torch
from torch import Tensor

from gsbp_ray.exchange.hub.client.participant import Event, EventMessage
from gsbp_ray.exchange.hub.protocol import messages as m
from gsbp_ray.transport.channel import Channel

_Layouts = dict[str, tuple[str, list[int]]]
_Outline = list[tuple[EventMessage, _Layouts, m.Plan | None]]
# What a worker keeps of a named tensor.
Keep = Callable[[str, Tensor], Mapping[str, Tensor]]


class Relayed(NamedTuple):
    """What has happened at the first worker since it last told the others."""

    events: list[Event]
    may_go_on: bool = False
    round_bytes: int = 0
    other_bytes: int = 0


def relay(on_host: Channel, on_device: Channel, own: Relayed | None, keep: Keep | None) -> Relayed:
    """The first worker's `own`, on all of them. Only its tensors pass through the device."""
    if own and on_host.world_size == 1 and not keep:
        return own
    text = _outline(own.events) if own and own.events else b""
    header = torch.tensor([len(text), *own[1:]] if own else [0] * 4, device=on_host.device)
    length, may_go_on, *sent = on_host.broadcast(header).tolist()
    events = []
    if length:
        outline = torch.frombuffer(bytearray(text or length), dtype=torch.uint8)
        text = on_host.broadcast(outline.to(on_host.device)).cpu().numpy().tobytes()
        for place, (message, layouts, plan) in enumerate(
            msgspec.msgpack.decode(text, type=_Outline)
        ):
            tensors: dict[str, Tensor] = {}
            for name, (dtype, shape) in layouts.items():
                if own:
                    tensor = own.events[place].tensors[name].to(on_device.device)
                else:
                    tensor = torch.empty(
                        shape, dtype=getattr(torch, dtype), device=on_device.device
                    )
                on_device.broadcast(tensor.view(-1).view(torch.uint8))
                if keep or not own:
                    tensors |= keep(name, tensor) if keep else {name: tensor}
            events.append(Event(message, tensors, plan))
    return Relayed(events, bool(may_go_on), *sent)


def _outline(events: list[Event]) -> bytes:
    def layouts(event: Event) -> _Layouts:
        return {
            name: (str(tensor.dtype).removeprefix("torch."), [*tensor.shape])
            for name, tensor in event.tensors.items()
        }

    return msgspec.msgpack.encode([(each.message, layouts(each), each.plan) for each in events])
