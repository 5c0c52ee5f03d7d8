"""The states of all ranks in one piece, which one rank can save. See docs/formats.md."""

import hashlib
import io
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gsbp_ray.compression.replica.sharding import as_plain, is_sharded
from gsbp_ray.errors import SetupError
from gsbp_ray.transport.channel import Channel

FORMAT = 1
_KEY = "gsbp_portable"
_REFERENCE = "gsbp tensor "

State = dict[str, Any]


def is_portable(state: State) -> bool:
    return _KEY in state


def of_ranks(states: list[State] | None) -> State:
    return {_KEY: FORMAT, "ranks": states}


def ranks_of(portable: State) -> list[State]:
    """One rank's own state counts as a list of one."""
    if not is_portable(portable):
        return [portable]
    if portable[_KEY] != FORMAT:
        raise SetupError(
            f"this portable state has format {portable[_KEY]!r}; this release of gsbp-ray reads "
            f"format {FORMAT}"
        )
    if portable["ranks"] is None:
        raise SetupError(
            "this is what portable_state_dict() returns on ranks other than 0, which holds "
            "nothing: save that of rank 0, and load it on all ranks"
        )
    return portable["ranks"]


def gather(own: State, channel: Channel, everywhere: bool) -> State:
    """All ranks call it. A tensor that several hold alike is sent and stored once."""
    tensors: dict[str, Tensor] = {}

    def set_aside(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        tensors[name := _name_by_content(value)] = value
        return name

    outline = map_leaves(on_the_host(own), set_aside)
    held_earlier = {n for names in channel.gather_json([*tensors])[: channel.rank] for n in names}
    new = {name: tensor for name, tensor in tensors.items() if name not in held_earlier}
    parts = [
        from_bytes(part) for part in channel.gather_bytes(to_bytes([outline, new]), everywhere)
    ]
    tensors = {name: tensor for _, sent in parts for name, tensor in sent.items()}

    def put_back(value: Any) -> Any:
        return tensors[value] if isinstance(value, str) and value.startswith(_REFERENCE) else value

    return of_ranks([map_leaves(outline, put_back) for outline, _ in parts] or None)


def on_the_host(state: Any) -> Any:
    """A copy of tensors and plain values, in which no two tensors share memory."""

    def copied(value: Any) -> Any:
        if is_sharded(value):
            return on_the_host(as_plain(value))
        return value.detach().to("cpu", copy=True) if isinstance(value, Tensor) else value

    return map_leaves(state, copied)


def map_leaves(state: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(state, dict):
        return {key: map_leaves(value, change) for key, value in state.items()}
    if type(state) in (list, tuple):
        return type(state)(map_leaves(value, change) for value in state)
    return change(state)


def to_bytes(state: Any) -> bytes:
    torch.save(state, content := io.BytesIO())
    return content.getvalue()


def from_bytes(content: bytes) -> Any:
    return torch.load(io.BytesIO(content), "cpu", weights_only=True)


def _name_by_content(tensor: Tensor) -> str:
    dense = tensor.to_dense()
    layout = dense.dtype, dense.shape, dense.stride(), tensor.layout
    checksum = hashlib.sha256(str(layout).encode())
    checksum.update(dense.contiguous().flatten().view(torch.uint8).numpy().data)
    return _REFERENCE + checksum.hexdigest()
