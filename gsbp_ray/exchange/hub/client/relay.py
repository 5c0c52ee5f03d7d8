"""Passes what a site's first worker has heard from the hub on to its other workers."""

from typing import NamedTuple

import msgspec
import torch

from gsbp_ray.exchange.hub.client.participant import News
from gsbp_ray.exchange.hub.protocol import messages as m
from gsbp_ray.transport.channel import Channel

_Layouts = dict[str, tuple[str, list[int]]]
_Outline = list[tuple[m.Entry | m.Snapshot | m.Admitted | m.Refusal, _Layouts, m.Plan | None]]


class Bulletin(NamedTuple):
    news: list[News]
    may_go_on: bool
    round_bytes: int  # since the last one
    other_bytes: int


def relay(channel: Channel, own: Bulletin | None) -> Bulletin:
    """The first worker's `own`, on all of them."""
    if own and channel.world_size == 1:
        return own
    text = _outline(own.news) if own and own.news else b""
    header = torch.tensor([len(text), *own[1:]] if own else [0] * 4, device=channel.device)
    length, may_go_on, *sent = channel.broadcast(header).tolist()
    news = []
    if length:
        outline = torch.frombuffer(bytearray(text or length), dtype=torch.uint8)
        text = channel.broadcast(outline.to(channel.device)).cpu().numpy().tobytes()
        for place, (message, layouts, plan) in enumerate(
            msgspec.msgpack.decode(text, type=_Outline)
        ):
            tensors = {}
            for name, (dtype, shape) in layouts.items():
                empty = None if own else torch.empty(shape, dtype=getattr(torch, dtype))
                tensor = (own.news[place].tensors[name] if own else empty).to(channel.device)  # type: ignore[union-attr]
                channel.broadcast(tensor.view(-1).view(torch.uint8))
                tensors[name] = tensor
            news.append(News(message, tensors, plan))
    return own or Bulletin(news, bool(may_go_on), *sent)


def _outline(news: list[News]) -> bytes:
    def layouts(each: News) -> _Layouts:
        return {
            name: (str(tensor.dtype).removeprefix("torch."), [*tensor.shape])
            for name, tensor in each.tensors.items()
        }

    return msgspec.msgpack.encode([(each.message, layouts(each), each.plan) for each in news])
