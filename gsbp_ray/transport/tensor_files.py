"""Named tensors as safetensors, one at a time where they are many."""

import json
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from functools import partial
from itertools import chain
from os import PathLike
from typing import Any, TypeVar

import safetensors.torch
import torch
from torch import Tensor

from gsbp_ray.records import file_bytes
from gsbp_ray.records.file_bytes import Content, FileBytes

Key = TypeVar("Key", bound=Hashable)
_HEADER_BYTES_PER_TENSOR = 256  # beside its name
_VALUES_AT_ONCE = 2**22


class LazyTensors(Mapping[Key, Tensor]):
    """Each is made when it is asked for, and is not kept."""

    def __init__(self, makers: Mapping[Key, Callable[[], Tensor]]) -> None:
        self._makers = makers

    @classmethod
    def of(cls, keys: Iterable[Key], make: Callable[[Key], Tensor]) -> "LazyTensors[Key]":
        return cls({key: partial(make, key) for key in keys})

    def __getitem__(self, key: Key) -> Tensor:
        return self._makers[key]()

    def __contains__(self, key: object) -> bool:
        return key in self._makers

    def __iter__(self) -> Iterator[Key]:
        return iter(self._makers)

    def __len__(self) -> int:
        return len(self._makers)


def joined(*parts: Mapping[Key, Tensor]) -> LazyTensors[Key]:
    """Of two with one key, the later counts."""
    return LazyTensors({key: partial(part.__getitem__, key) for part in parts for key in part})


def pack(tensors: Mapping[str, Tensor], about: dict[str, str] | None = None) -> Content:
    """It asks for each tensor once, in their order."""
    held: dict[str, Tensor] = {}
    size, items = 0, iter(tensors.items())
    for name, tensor in items:
        if (size := size + tensor.nbytes) > file_bytes.MOST_HELD:
            return _write(chain(held.items(), [(name, tensor)], items), [*tensors], about)
        # A copy, since safetensors refuses tied weights.
        held[name] = tensor.detach().to("cpu", copy=True).contiguous()
    return safetensors.torch.save(held, about)


def unpack(content: Content) -> Mapping[str, Tensor]:
    """Raises `ValueError` unless it holds tensors."""
    try:
        if isinstance(content, FileBytes):
            return open_tensors(content.path, content)[0]
        return safetensors.torch.load(bytes(content))
    except safetensors.SafetensorError as error:
        raise ValueError(str(error)) from error


def open_tensors(
    path: str | PathLike, owner: object = None
) -> tuple[LazyTensors[str], dict[str, str]]:
    """A file's tensors, which keep its `owner` alive, and its metadata."""

    def read(name: str, _: object = owner) -> Tensor:
        # Mapped anew, so that its pages leave this process with the tensor.
        with safetensors.safe_open(path, "pt") as file:
            return file.get_tensor(name)

    with safetensors.safe_open(path, "pt") as file:
        return LazyTensors.of(file.offset_keys(), read), file.metadata() or {}


def copy_in_chunks(tensors: Mapping[str, Tensor], name: str, target: Tensor) -> None:
    """For a flat tensor as long as the model, of which a file then lends only a little at once."""
    if tensors[name].shape != target.shape:
        raise ValueError(f"its {name} does not fit the model")
    for start in range(0, len(target), _VALUES_AT_ONCE):
        span = slice(start, start + _VALUES_AT_ONCE)
        target[span] = tensors[name][span]


def _write(
    items: Iterable[tuple[str, Tensor]], names: list[str], about: dict[str, str] | None
) -> FileBytes:
    """The library needs all tensors at once. So this leaves room, and writes the header last."""
    header: dict[str, Any] = {"__metadata__": about} if about else {}
    room = -(-len(json.dumps([header, names])) // 8) * 8 + _HEADER_BYTES_PER_TENSOR * len(names)
    written, end = FileBytes(), 0
    written.file.seek(8 + room)
    for name, tensor in items:
        for chunk in tensor.detach().reshape(-1).split(_VALUES_AT_ONCE):
            written.file.write(chunk.cpu().contiguous().view(torch.uint8).numpy().data)
        span = [end, end := end + tensor.nbytes]
        header[name] = {"dtype": _name_of(tensor), "shape": [*tensor.shape], "data_offsets": span}
    written.file.seek(0)
    written.file.write(room.to_bytes(8, "little") + json.dumps(header).encode().ljust(room))
    return written


def _name_of(like: Tensor) -> str:
    """The format's name for its type."""
    empty = safetensors.torch.save({"": torch.empty(0, dtype=like.dtype)})
    return str(json.loads(empty[8:])[""]["dtype"])
