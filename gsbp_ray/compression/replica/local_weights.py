"""A replica's own weights: the values in its model, plus what those cannot hold."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from gsbp_ray.compression.blocks import BLOCK, as_blocks, as_flat
from gsbp_ray.compression.replica.parameters import DTYPES, to_host

# The columns of `LocalWeights.table`, which has a row for each tensor. A type is its place in
# `DTYPES`, and a remainder's address is where that of the tensor's first value would be.
ADDRESS, TYPE, KEEPS_ZEROS, REMAINDER_ADDRESS, REMAINDER_START, REMAINDER_STOP = range(COLUMNS := 6)
FP32, BF16, FP16 = range(len(DTYPES))

_CHUNK = 2**20
# Trained weights hold a stray zero now and then, which is no reason to keep their tensor's.
_LEAST_ZEROS_IN_A_BLOCK = 2


def rows_of_gradients(gradients: Sequence[Tensor | None]) -> tuple[tuple[int, int], ...]:
    """The first two columns of such a table, with the address 0 for a gradient that is missing."""
    return tuple((0, 0) if g is None else (g.data_ptr(), DTYPES.index(g.dtype)) for g in gradients)


class Remainder(NamedTuple):
    """What a part of a tensor lacks of the replica's weights, in fp32."""

    start: int
    values: Tensor

    @property
    def span(self) -> slice:
        return slice(self.start, self.start + len(self.values))


class LocalWeights:
    """Flat views of the model's tensors, with a remainder for two kinds of tensor.

    In half precision, the remainder has the finer digits, in which small updates add up. Where a
    tensor keeps zeros that no gradient reaches, such as a padding row's, a round moves the
    remainder in each zero's place: merely putting the zero back would be an edit in every step.

    `read` and `write` define what the kernels do with `table`.
    """

    def __init__(self, views: Sequence[Tensor], widths: Sequence[int] = ()) -> None:
        self.views, self.widths = views, list(widths) or [0] * len(views)
        self.remainders: dict[int, Remainder] = {}
        self._keeping_zeros: set[int] = set()
        self.restart(range(len(views)))

    def bind(self, views: Sequence[Tensor]) -> None:
        """Point at these tensors, which the kernels then reach by their addresses."""
        rows = []
        for index, view in enumerate(views):
            start, values = self.remainders.get(index, (0, view[:0]))
            remainder = values.data_ptr() - 4 * start, start, start + len(values)
            kind = DTYPES.index(view.dtype)
            rows.append((view.data_ptr(), kind, index in self._keeping_zeros, *remainder))
        self.views, self.types = views, {row[TYPE] for row in rows}
        self.table = torch.tensor(rows, device=views[0].device)

    def restart(self, indices: Iterable[int]) -> None:
        """Find the zeros that these tensors keep from now on."""
        for index in indices:
            view, width = self.views[index], self.widths[index]
            parts = view.split(-(-_CHUNK // width) * width if width else _CHUNK)
            counts = torch.cat([_zeros(part, width).sum(1) for part in parts])
            blocks = (counts >= _LEAST_ZEROS_IN_A_BLOCK).nonzero()
            self._keeping_zeros.discard(index)
            if view.dtype == torch.float32:
                self.remainders.pop(index, None)
            elif index not in self.remainders:
                self.remainders[index] = Remainder(0, torch.zeros_like(view, dtype=torch.float32))
            if len(blocks):
                span = slice(BLOCK * int(blocks[0]), BLOCK * (int(blocks[-1]) + 1))
                span = slice(0, len(view)) if width else span
                self.remainders.setdefault(
                    index, Remainder(span.start, torch.zeros_like(view[span]))
                )
                self._keeping_zeros.add(index)
        self.bind(self.views)

    def read(self, index: int) -> Tensor:
        """A tensor's weights as a round sees them. Without a remainder, that is the view itself."""
        if not (remainder := self.remainders.get(index)):
            return self.views[index]
        weights = self.views[index].to(torch.float32, copy=True)
        weights[remainder.span] += remainder.values
        return weights

    def write(self, index: int, weights: Tensor, where: Tensor | None = None) -> None:
        """Store what a round has made of `read`'s result: all of it, or only `where` says."""
        view, remainder = self.views[index], self.remainders.get(index)
        stored = weights.to(view.dtype, copy=bool(remainder))
        self.copy_zeros(index, stored)
        if remainder:
            left = weights[remainder.span] - stored[remainder.span]
            kept = left if where is None else left.where(where[remainder.span], remainder.values)
            remainder.values.copy_(kept)
        view.copy_(stored if where is None else stored.where(where, view))

    def values(self, index: int) -> Tensor:
        """A tensor's weights in fp32, with its zeros. For an fp32 one, that is the view itself."""
        view = self.views[index]
        return view if view.dtype == torch.float32 else self.read(index).masked_fill_(view == 0, 0)

    def assign(self, index: int, values: Tensor) -> None:
        """Replace a tensor's weights, zeros included."""
        # Through `.data`, since this may come between the first forward and backward pass.
        view, remainder = self.views[index].data.copy_(values), self.remainders.get(index)
        if remainder:
            span = remainder.span
            torch.sub(values[span].to(view.device), view[span], out=remainder.values)

    def keeps_zeros(self, index: int) -> bool:
        return index in self._keeping_zeros

    def kept_zeros(self, index: int) -> Tensor:
        """Which of a tensor's values are zeros that it keeps."""
        view = self.views[index]
        kept = torch.zeros_like(view, dtype=torch.bool)
        if self.keeps_zeros(index):
            span = self.remainders[index].span
            part, width = view[span], self.widths[index]
            kept[span] = as_flat(_zeros(part, width), len(part), width)
        return kept

    def copy_zeros(self, index: int, target: Tensor) -> None:
        if self.keeps_zeros(index):
            target.masked_fill_(self.kept_zeros(index), 0)

    def state_dict(self) -> dict[str, Any]:
        """All but the model's own values."""
        remainders = {
            index: {"start": start, "values": to_host(values)}
            for index, (start, values) in self.remainders.items()
        }
        return {"remainders": remainders, "keeping_zeros": tuple(sorted(self._keeping_zeros))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        device = self.views[0].device
        for index, saved in state["remainders"].items():
            start, values = saved["start"], saved["values"]
            # The kernels follow these without a check of their own.
            if values.dtype != torch.float32 or start + len(values) > len(self.views[index]):
                raise ValueError(f"the remainder of tensor {index} does not fit it")
            if self.widths[index]:  # its blocks may have been cut otherwise
                start, values = (
                    0,
                    pad(values, (start, len(self.views[index]) - start - len(values))),
                )
            self.remainders[index] = Remainder(start, values.to(device, copy=True))
        for index in self.remainders.keys() - state["remainders"].keys():
            self.remainders[index].values.zero_()
        self._keeping_zeros = set(state["keeping_zeros"])
        self.bind(self.views)


def _zeros(values: Tensor, width: int) -> Tensor:
    """By blocks. One that is all zeros moves only if another replica trains it, so it is free."""
    others, zeros = as_blocks(values != 0, width), as_blocks(values == 0, width)
    return zeros & others.any(1, keepdim=True)
