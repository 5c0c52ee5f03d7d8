"""The trained parameters as methods see them: flat, fp32, and in the order they have in memory."""

from collections.abc import Callable, Collection, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from gsbp_ray.compression.replica.checksums import checksummer
from gsbp_ray.compression.replica.masters import absorber
from gsbp_ray.compression.replica.sharding import local_part
from gsbp_ray.errors import SetupError

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_CHUNK = 2**20


def flat_view(tensor: Tensor) -> Tensor:
    part = local_part(tensor)
    return part.detach().as_strided((part.numel(),), (1,))


def memory_order(tensor: Tensor) -> list[int]:
    """The dimensions longer than 1, outermost in memory first."""
    long_dims = [dim for dim in range(tensor.dim()) if tensor.shape[dim] > 1]
    return sorted(long_dims, key=lambda dim: -tensor.stride()[dim])


def layout_of(tensor: Tensor) -> dict[str, Any]:
    """As plain data. The order is None where it is the usual one."""
    order, dtype = memory_order(tensor), str(tensor.dtype).removeprefix("torch.")
    return {
        "shape": [*tensor.shape],
        "dtype": dtype,
        "order": None if order == sorted(order) else order,
    }


def spell_layout(layout: dict[str, Any]) -> str:
    order = f" in memory order {layout['order']}" if layout["order"] else ""
    return f"{layout['shape']} torch.{layout['dtype']}{order}"


def describe(tensor: Tensor) -> str:
    return spell_layout(layout_of(tensor))


def distance(first: Tensor, second: Tensor) -> Tensor:
    """Of flat tensors. In chunks, because torch would first hold their whole difference."""
    if len(first) <= _CHUNK:
        return torch.dist(first, second)
    chunks = zip(first.split(_CHUNK), second.split(_CHUNK), strict=True)
    return torch.stack([torch.dist(*pair) for pair in chunks]).norm()


def total_distance(first: Sequence[Tensor], second: Sequence[Tensor]) -> float:
    distances = [distance(x, w) for x, w in zip(first, second, strict=True)]
    return float(torch.stack(distances).norm())


def narrowed(values: Tensor, dtype: torch.dtype) -> Tensor:
    """A cast that keeps finite values finite."""
    if dtype != torch.float16:
        return values.to(dtype)
    largest = torch.finfo(dtype).max
    return torch.where(values.isfinite(), values.clamp(-largest, largest), values).to(dtype)


def to_host(tensor: Tensor) -> Tensor:
    """A copy that later steps do not change, and that takes no GPU memory."""
    return tensor.detach().to("cpu", copy=True)


def needing_gradients(parameters: Sequence[Tensor]) -> list[int]:
    return [place for place, parameter in enumerate(parameters) if parameter.requires_grad]


class Parameters:
    """The user's tensors stay where they are; only half-precision ones get an fp32 master."""

    def __init__(
        self, named: Sequence[tuple[str, nn.Parameter]], trained: Collection[int] | None = None
    ) -> None:
        """`trained` has places in `named`; by default, of those that require a gradient."""
        self.all = [parameter for _, parameter in named]
        self.trained = needing_gradients(self.all) if trained is None else sorted(trained)
        held = [named[place] for place in self.trained if local_part(self.all[place]).numel()]
        self.names, self.tensors = [name for name, _ in held], [p for _, p in held]
        _require_supported(self.names, [local_part(p) for p in self.tensors])
        self.device = self.tensors[0].device
        self.shapes = [local_part(p).shape for p in self.tensors]
        self.layouts = [layout_of(p) for p in self.tensors]
        self._addresses: list[int] = []
        self.views: list[Tensor] = []
        self._masters: dict[int, Tensor] = {}
        self._absorb: Callable[[], None] | None = None
        self._checksums: Callable[[], Tensor] | None = None
        self.refresh_views()

    def refresh_views(self) -> None:
        """Keep up with storage that has moved, as cuDNN's `flatten_parameters` moves it."""
        addresses = [local_part(parameter).data_ptr() for parameter in self.tensors]
        if addresses == self._addresses:
            return
        for name, parameter, layout in zip(self.names, self.tensors, self.layouts, strict=True):
            if layout_of(parameter) != layout or parameter.device != self.device:
                raise SetupError(
                    f"{name} was {spell_layout(layout)} on {self.device} at set-up, and is now "
                    f"{describe(parameter)} on {parameter.device}. Convert or move the model first."
                )
        self._addresses, self._absorb, self._checksums = addresses, None, None
        self.views = [flat_view(parameter) for parameter in self.tensors]

    def checksums(self) -> Tensor:
        """Of the model's own values."""
        self._checksums = self._checksums or checksummer(self.views)
        return self._checksums()

    def make_masters(self) -> None:
        halves = (i for i, view in enumerate(self.views) if view.dtype != torch.float32)
        self._masters = {index: self.views[index].float() for index in halves}
        self._absorb = None

    def weights(self) -> list[Tensor]:
        """The fp32 weights. After changing them, call `copy_masters_to_model`."""
        if not self._masters:
            return self.views
        return [self._masters.get(index, view) for index, view in enumerate(self.views)]

    def absorb_steps(self) -> None:
        """Add to the masters what the optimizer did to their parameters, and round those anew."""
        if self._masters:
            halves = [self.views[index] for index in self._masters]
            self._absorb = self._absorb or absorber(list(self._masters.values()), halves)
            self._absorb()

    def take_from_model(self, chosen: Sequence[bool]) -> None:
        """Drop the finer digits of these masters, which would turn a masked value from zero."""
        for index, master in self._masters.items():
            if chosen[index]:
                master.copy_(self.views[index])

    def copy_masters_to_model(self) -> None:
        if self._masters:
            torch._foreach_copy_([self.views[i] for i in self._masters], [*self._masters.values()])

    def assign(self, weights: Sequence[Tensor]) -> None:
        for target, source in zip(self.weights(), weights, strict=True):
            target.copy_(source)
        self.copy_masters_to_model()


def _require_supported(names: Sequence[str], tensors: Sequence[Tensor]) -> None:
    if not tensors:
        raise SetupError("no parameter requires a gradient, so there is nothing to train")
    for name, tensor in zip(names, tensors, strict=True):
        if tensor.dtype not in _DTYPES:
            raise SetupError(f"{name} is {tensor.dtype}; parameters must be fp32, bf16 or fp16")
        if type(tensor.data) is not Tensor:
            raise SetupError(f"{name} is a {type(tensor.data).__name__}; it must be a plain tensor")
        if tensor.device != tensors[0].device:
            raise SetupError(
                f"{name} is on {tensor.device} and {names[0]} on {tensors[0].device}; "
                "a worker's parameters must be on one device"
            )
        if tensor.stride() != torch.empty_like(tensor, device="meta").stride():
            raise SetupError(f"{name} is a strided view; make it contiguous")
    spans = sorted((t.data_ptr(), t.nbytes, name) for name, t in zip(names, tensors, strict=True))
    for (start, length, name), (next_start, _, next_name) in pairwise(spans):
        if start + length > next_start:
            raise SetupError(
                f"{name} and {next_name} are two parameters on the same memory. "
                "To tie them, assign the parameter itself and not its .data."
            )
