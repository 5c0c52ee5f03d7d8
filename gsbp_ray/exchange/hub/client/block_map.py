"""Between a run's blocks and those of one worker's pieces. Nothing here waits for a GPU."""

from itertools import accumulate

import torch
from torch import Tensor

from gsbp_ray.compression.blocks import BLOCK, Blocks, blocks_in
from gsbp_ray.compression.gsbp.kernels import reference, wire
from gsbp_ray.compression.gsbp.kernels.arguments import Landing
from gsbp_ray.exchange.hub.client.pieces import Pieces
from gsbp_ray.transport.channel import Channel


class BlockMap:
    """A block that shards' edges cut is *split*. Each of its workers has a short one for it."""

    def __init__(self, pieces: Pieces, widths: list[int], workers: Channel) -> None:
        """All workers make it."""
        self._workers, device = workers, pieces.device
        run = Blocks(pieces.whole_sizes, torch.device("cpu"), widths)
        firsts, self.count = list(accumulate(run.counts, initial=0)), run.count
        ranges, parts, own = [], [], 0
        for index, (number, start, stop) in enumerate(pieces.spans):
            width = widths[number]
            first = firsts[number] + (blocks_in(start, width) if width else start // BLOCK)
            ranges.append(torch.arange(first, first + blocks_in(stop - start, width)))
            if pieces.is_part_of_a_block(index):
                parts.append((first, own, start % BLOCK, stop - start))
            own += len(ranges[-1])
        self._stand_in = own
        self._of_own = torch.cat(ranges).to(device, torch.int32)
        self._own_of = torch.full((run.count,), own, dtype=torch.int32, device=device)
        self._own_of[self._of_own] = torch.arange(own, dtype=torch.int32, device=device)

        columns = torch.tensor(parts, dtype=torch.int64).view(-1, 4).T.contiguous()
        self._blocks_of_parts, self._parts, self._lanes, self._lengths = columns.to(device)
        self._own_of[self._blocks_of_parts] = own
        split = sorted(
            {block for each in workers.gather_json(columns[0].tolist()) for block in each}
        )
        self._split = torch.tensor(split, dtype=torch.int64, device=device)
        self._split_lengths = run.locate(self._split.cpu())[1].to(device)
        self._rows_of_parts = torch.searchsorted(self._split, self._blocks_of_parts)

    @property
    def has_split_blocks(self) -> bool:
        return bool(len(self._split))

    def own_blocks(self, drawn: Tensor) -> Tensor:
        """With the stand-in for each that this worker does not hold whole."""
        return self._own_of[drawn].long()

    def own_values(self, of_blocks: Tensor) -> Tensor:
        """From a value for each of the run's blocks."""
        own = of_blocks.to(self._of_own.device)[self._of_own]
        return torch.cat([own, own.new_zeros(1)])

    def summed(self, of_own_blocks: Tensor) -> Tensor:
        """Over the workers, for each of the run's blocks. All of them call it."""
        total = of_own_blocks.new_zeros(self.count)
        return self._workers.all_reduce(total.index_add_(0, self._of_own, of_own_blocks[:-1]))

    @property
    def parts(self) -> Tensor:
        """This worker's own blocks that are parts of split ones."""
        return self._parts

    def add_split(self, records: Tensor, drawn: Tensor, of_parts: Tensor) -> None:
        """Fill in a round's split blocks, from each worker's records of its `parts`. All call it.

        Any record will do for error feedback, so it costs nothing that these are rounded twice.
        """
        lanes = torch.arange(BLOCK, device=drawn.device) - self._lanes[:, None]
        is_inside = (lanes >= 0) & (lanes < self._lengths[:, None])
        shifted = reference.decode(of_parts).gather(1, lanes.clamp(min=0)) * is_inside
        values = shifted.new_zeros(len(self._split), BLOCK)
        self._workers.all_reduce(values.index_add_(0, self._rows_of_parts, shifted))
        places, is_drawn = _find(self._split, drawn)
        whole = reference.encode_values(values, self._split_lengths, records)
        records.index_add_(0, places, whole * is_drawn[:, None])

    def landings(self, landing: Landing) -> list[Landing]:
        """Of this worker's parts, if any, and of its whole blocks."""
        whole = landing._replace(drawn=self.own_blocks(landing.drawn))
        if not len(self._parts):
            return [whole]
        places, is_drawn = _find(self._blocks_of_parts, landing.drawn)
        mean = landing.mean._replace(terms=self._shifted(landing.mean.terms, places))
        sent = None if landing.sent is None else self._shifted(landing.sent, places)
        return [Landing(self._parts.where(is_drawn, self._stand_in), mean, sent), whole]

    def _shifted(self, records: Tensor, places: Tensor) -> Tensor:
        """Those at the places, each from its part's first value on."""
        chosen = records[..., places, :]
        bits = reference.unpack_bits(chosen[..., wire.SIGNS_AT :]).unflatten(-1, (-1, BLOCK))
        lanes = (torch.arange(BLOCK, device=places.device) + self._lanes[:, None, None]) % BLOCK
        moved = bits.gather(-1, lanes.expand_as(bits)).flatten(-2)
        return torch.cat([chosen[..., : wire.SIGNS_AT], reference.pack_bits(moved)], -1)


def _find(blocks: Tensor, drawn: Tensor) -> tuple[Tensor, Tensor]:
    """Where each is among the drawn ones, and whether it is."""
    places = torch.searchsorted(drawn, blocks).clamp(max=len(drawn) - 1)
    return places, drawn[places] == blocks
