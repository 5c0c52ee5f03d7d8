"""The trained parameters as methods see them: flat, and in the order they have in memory."""

from collections.abc import Callable, Collection, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gsbp_ray.compression.blocks import BLOCK
from gsbp_ray.compression.replica.rank_local import is_rank_local
from gsbp_ray.compression.replica.sharding import is_sharded, local_part
from gsbp_ray.errors import SetupError

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_CHUNK = 2**20
_TABLES = nn.Embedding, nn.EmbeddingBag
# What writes a tensor's values into a flat one; or None for its own.
Writer = Callable[[Tensor], None] | None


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


def narrowed(values: Tensor, dtype: torch.dtype) -> Tensor:
    """A cast that keeps finite values finite."""
    if dtype != torch.float16:
        return values.to(dtype)
    largest = torch.finfo(dtype).max
    return torch.where(values.isfinite(), values.clamp(-largest, largest), values).to(dtype)


def to_host(tensor: Tensor) -> Tensor:
    """A copy that later steps do not change, and that takes no GPU memory."""
    return tensor.detach().to("cpu", copy=True)


def start_copy_to_host(tensor: Tensor) -> Callable[[], Tensor]:
    """Returns what waits for a GPU's tensor. Any other is not copied."""
    if not tensor.is_cuda:
        return lambda: tensor
    copy = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    copy.copy_(tensor, non_blocking=True)
    copied = torch.cuda.current_stream(tensor.device).record_event()
    return lambda: copied.synchronize() or copy


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """A host's tensor on that device, without making a GPU's host wait."""
    is_upload = device.type == "cuda" and tensor.is_cpu
    return tensor.pin_memory().to(device, non_blocking=True) if is_upload else tensor.to(device)


def is_to_be_exchanged(parameter: Tensor) -> bool:
    return parameter.requires_grad and not is_rank_local(parameter)


def needing_gradients(parameters: Sequence[Tensor]) -> list[int]:
    return [place for place, parameter in enumerate(parameters) if is_to_be_exchanged(parameter)]


class Span(NamedTuple):
    """Where a view's values lie in one of the tensors that the replicas exchange."""

    tensor: int
    start: int
    stop: int


class Parameters:
    """The user's tensors that are trained, and a flat view of each."""

    def __init__(
        self,
        named: Sequence[tuple[str, nn.Parameter]],
        trained: Collection[int] | None = None,
        held: Collection[int] | None = None,
    ) -> None:
        """`trained` has places in `named`; by default, of those that require a gradient.

        It has views of those that this worker has `held`, which by default are all.
        """
        self.all = [parameter for _, parameter in named]
        self.trained = needing_gradients(self.all) if trained is None else sorted(trained)
        self.whole = dict(named[place] for place in self.trained if self.all[place].numel())
        self.places = [p for p in held or self.trained if local_part(self.all[p]).numel()]
        self.names = [named[place][0] for place in self.places]
        self.tensors = [self.all[place] for place in self.places]
        _require_supported(self.names, [local_part(p) for p in self.tensors])
        self.device = self.tensors[0].device
        self.shapes = [local_part(p).shape for p in self.tensors]
        self.layouts = [layout_of(p) for p in self.tensors]
        self._addresses: list[int] = []
        self.views: list[Tensor] = []
        self._has_shards = any(map(is_sharded, self.tensors))
        self.refresh_views()
        self.whole_sizes = [len(view) for view in self.views]
        self.spans = [Span(index, 0, size) for index, size in enumerate(self.whole_sizes)]

    @property
    def source(self) -> "Parameters":
        """The same, with one view for each tensor."""
        return self

    def writers_of_source(self, writers: Sequence[Writer]) -> Sequence[Writer]:
        """From one for each view."""
        return writers

    def gradient(self, index: int) -> Tensor | None:
        """This rank's part, in the order of its view. None unless it is there and dense."""
        parameter = self.tensors[index]
        if (gradient := parameter.grad) is None or gradient.is_sparse:
            return None
        if local_part(gradient).stride() != local_part(parameter).stride():
            gradient = parameter.grad = torch.empty_like(parameter).copy_(gradient)
        return local_part(gradient)

    def refresh_views(self) -> None:
        """Keep up with storage that has moved, as cuDNN's `flatten_parameters` moves it."""
        parts = map(local_part, self.tensors) if self._has_shards else self.tensors
        addresses = list(map(Tensor.data_ptr, parts))
        if addresses == self._addresses:
            return
        for name, parameter, layout in zip(self.names, self.tensors, self.layouts, strict=True):
            if layout_of(parameter) != layout or parameter.device != self.device:
                raise SetupError(
                    f"{name} was {spell_layout(layout)} on {self.device} at set-up, and is now "
                    f"{describe(parameter)} on {parameter.device}. Convert or move the model first."
                )
        self._addresses, self.views = addresses, [flat_view(tensor) for tensor in self.tensors]


def row_widths(model: nn.Module, tensors: Sequence[Tensor]) -> list[int]:
    """For each tensor with an embedding's shape, whose rows do not fill whole blocks. Else 0."""
    tables = {m.weight.shape for m in model.modules() if isinstance(m, _TABLES)}
    return [
        t.shape[1] if t.shape in tables and t.shape[1] % BLOCK and t.is_contiguous() else 0
        for t in tensors
    ]


def _require_supported(names: Sequence[str], tensors: Sequence[Tensor]) -> None:
    if not tensors:
        raise SetupError("no parameter requires a gradient, so there is nothing to train")
    for name, tensor in zip(names, tensors, strict=True):
        if tensor.dtype not in DTYPES:
            raise SetupError(f"{name} is {tensor.dtype}; parameters must be fp32, bf16 or fp16")
        if (kind := type(tensor.detach())) is not Tensor:
            raise SetupError(f"{name} is a {kind.__name__}; it must be a plain tensor")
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
