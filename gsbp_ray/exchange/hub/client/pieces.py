"""A worker's shards, cut where the run's blocks are, which know nothing of the sharding."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn

from gsbp_ray.compression.blocks import BLOCK
from gsbp_ray.compression.replica.parameters import Parameters, Span, Writer, flat_view
from gsbp_ray.compression.replica.sharding import first_value


class Pieces(Parameters):
    """Each is whole blocks of one tensor, or the part of a block that a shard's edge has cut.

    The last is a block of zeros, which stands in for each drawn block that another worker holds.
    """

    def __init__(self, source: Parameters, widths: Sequence[int]) -> None:
        """`widths` are those of the run's tensors."""
        vars(self).update(vars(source))
        self._source, numbers = source, {name: n for n, name in enumerate(source.whole)}
        self.whole_sizes = [tensor.numel() for tensor in source.whole.values()]
        self._cuts: list[tuple[int, slice]] = []  # each piece's tensor among the source's
        self.spans = []
        for index, (name, view) in enumerate(zip(source.names, source.views, strict=True)):
            number, first = numbers[name], first_value(source.tensors[index])
            size = self.whole_sizes[number]
            for start, stop in _cut(first, first + len(view), size, widths[number]):
                self._cuts.append((index, slice(start - first, stop - first)))
                self.spans.append(Span(number, start, stop))
        self._stand_in = nn.Parameter(torch.zeros(BLOCK, device=source.device), False)
        self.tensors = [*(source.tensors[index] for index, _ in self._cuts), self._stand_in]
        self.widths = [*(widths[span.tensor] for span in self.spans), 0]
        self._source_views: list[Tensor] = []
        self.refresh_views()
        self.shapes = [view.shape for view in self.views]

    @property
    def source(self) -> Parameters:
        return self._source

    def refresh_views(self) -> None:
        self.source.refresh_views()
        if (views := self.source.views) is not self._source_views:
            self._source_views = views
            self.views = [*(views[i][cut] for i, cut in self._cuts), flat_view(self._stand_in)]

    def gradient(self, index: int) -> Tensor | None:
        if index == len(self._cuts):
            return None
        source, cut = self._cuts[index]
        return None if (whole := self.source.gradient(source)) is None else flat_view(whole)[cut]

    def writers_of_source(self, writers: Sequence[Writer]) -> Sequence[Writer]:
        parts: list[list[tuple[slice, Writer]]] = [[] for _ in self.source.tensors]
        for (index, cut), write in zip(self._cuts, writers, strict=False):
            parts[index].append((cut, write))

        def write_parts(index: int, target: Tensor) -> None:
            for cut, write in parts[index]:
                write(target[cut]) if write else target[cut].copy_(self.source.views[index][cut])

        return [
            partial(write_parts, index) if any(write for _, write in own) else None
            for index, own in enumerate(parts)
        ]

    def is_part_of_a_block(self, index: int) -> bool:
        number, start, stop = self.spans[index]
        ends_early = stop % BLOCK and stop < self.whole_sizes[number]
        return not self.widths[index] and bool(start % BLOCK or ends_early)


def _cut(start: int, stop: int, size: int, width: int) -> Iterator[tuple[int, int]]:
    """A shard has whole rows, and so a table's has whole blocks."""
    inner = () if width else (start + -start % BLOCK, stop - stop % BLOCK * (stop < size))
    return pairwise(sorted({start, stop, *(edge for edge in inner if start < edge < stop)}))
