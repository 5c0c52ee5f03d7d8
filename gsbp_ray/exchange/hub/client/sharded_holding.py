"""The same where each worker of a site holds a part, so that all of them must read."""

from collections.abc import Callable, Mapping
from functools import partial, wraps
from itertools import accumulate, compress
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gsbp_ray.compression.blocks import BLOCK
from gsbp_ray.compression.gsbp.kernels import wire
from gsbp_ray.compression.gsbp.kernels.arguments import Landing
from gsbp_ray.compression.gsbp.method import Gsbp, records_in
from gsbp_ray.compression.replica.checksums import Spans
from gsbp_ray.compression.replica.sharding import whole_of
from gsbp_ray.exchange.hub.client.block_map import BlockMap
from gsbp_ray.exchange.hub.client.holding import Holding
from gsbp_ray.exchange.hub.client.participant import Event, Reading, Revert
from gsbp_ray.exchange.hub.client.pieces import Pieces
from gsbp_ray.exchange.hub.state import SCALES, Tensors
from gsbp_ray.transport.channel import Channel
from gsbp_ray.transport.tensor_files import LazyTensors, joined

if TYPE_CHECKING:
    from gsbp_ray.exchange.hub.client.follower import Follower

_AS_LONG_AS_THE_MODEL = "weights", "velocity"


def _together(read: Callable[..., Any]) -> Callable[..., Any]:
    """The first worker's call makes the others call it too."""

    @wraps(read)
    def announced(self: "ShardedHolding", *numbers: int, **tensors: Tensor) -> Any:
        if self.announce:
            self.announce([Event(Reading(read.__name__, [*map(int, numbers)]), tensors)])
        return read(self, *numbers, **tensors)

    return announced


class ShardedHolding(Holding):
    """The replica is of a worker's `Pieces`. The hub sees no difference."""

    def __init__(
        self, follower: "Follower", method: Gsbp, widths: list[int], workers: Channel
    ) -> None:
        super().__init__(follower, method)
        pieces = follower.replica.parameters
        assert isinstance(pieces, Pieces)
        self._pieces, self._workers = pieces, workers
        self.blocks = BlockMap(pieces, widths, workers)
        self.announce: Callable[[list[Event]], object] | None = None  # on the first worker
        self._pieces_of: list[list[int]] = [[] for _ in widths]
        for index, span in enumerate(pieces.spans):
            self._pieces_of[span.tensor].append(index)

    def on_any_worker(self, flag: Tensor) -> Tensor:
        return self._workers.all_reduce(flag.byte(), "max").bool()

    def checksums(self) -> list[int]:
        return self._checksums(self._replica.values).tolist()

    def shared_checksum(self) -> int:
        return int(self._checksums(self._method.shared.__getitem__).sum())

    @_together
    def edited(self) -> list[int]:
        flags = torch.zeros(len(self._pieces_of), dtype=torch.uint8, device=self._workers.device)
        for span in compress(self._pieces.spans, self._replica.edits.noted.tolist()):
            flags[span.tensor] = 1
        return self._workers.all_reduce(flags, "max").nonzero().flatten().tolist()

    @_together
    def weight(self, index: int) -> Tensor:
        whole = torch.zeros(self._pieces.whole_sizes[index], device=self._workers.device)
        for piece in self._pieces_of[index]:
            _, start, stop = self._pieces.spans[piece]
            whole[start:stop] = super().weight(piece)
        self._workers.all_reduce(whole.view(torch.int32))  # as integers, so that -0 stays
        return whole

    @_together
    def frozen(self, place: int) -> Tensor:
        return whole_of(super().frozen(place))

    @_together
    def sample(self) -> Tensor:
        own = super().sample()
        if own.dim() > 1:  # of the gradients' values
            return self._workers.all_reduce(own)
        return self.blocks.summed(own.float()).to(own.dtype)

    @_together
    def encode(self, bits: int, uses_gain: int, *, drawn: Tensor, checksum: Tensor) -> Tensor:
        blocks, state = self.blocks, self._method.shared_state
        row = super().encode(bits, uses_gain, drawn=blocks.own_blocks(drawn), checksum=checksum)
        self._workers.all_reduce(row, "max")  # each has zeros for the others' blocks
        if blocks.has_split_blocks:
            own = row.new_zeros(1, len(blocks.parts), wire.record_size(bits=2))
            if len(blocks.parts):
                weights = state.tensors.weights, self._replica.local
                state.kernels.encode(state.blocks, blocks.parts, *weights, own)
            if uses_gain:
                own *= ~self.on_any_worker(self._replica.edits.is_any_noted)
            blocks.add_split(records_in(row, bits)[0], drawn, own[0])
        return row

    # What the hub sends, as this worker needs it.

    def by_tensors(self, event: Event) -> Event:
        """For the first worker to pass on: no tensor is then as long as the model."""
        if "velocity" not in (tensors := event.tensors):
            return event
        starts = list(accumulate(self._pieces.whole_sizes, initial=0))

        def velocity(index: int) -> Tensor:
            return tensors["velocity"][starts[index] : starts[index + 1]]

        makers = {
            name: partial(tensors.__getitem__, name) for name in tensors.keys() - {"velocity"}
        }
        makers |= {f"velocity/{i}": partial(velocity, i) for i in range(len(self._pieces_of))}
        return event._replace(tensors=LazyTensors(makers))

    def keep(self, name: str, tensor: Tensor) -> Mapping[str, Tensor]:
        """Of one that is passed on: its pieces, by their own places."""
        kind, _, number = name.partition("/")
        if kind not in _AS_LONG_AS_THE_MODEL:
            return {
                name: self.blocks.own_values(tensor) if name in (SCALES, "cooldown") else tensor
            }
        spans = {index: self._pieces.spans[index] for index in self._pieces_of[int(number)]}
        return {f"{kind}/{i}": tensor[a:b].to("cpu", copy=True) for i, (_, a, b) in spans.items()}

    def localized(self, event: Event) -> Event:
        """One that has been passed on."""
        if isinstance(event.message, Revert):
            return Event(Revert([i for t in event.message.indices for i in self._pieces_of[t]]), {})
        if "velocity/0" not in event.tensors:
            return event
        parts = [event.tensors[f"velocity/{i}"] for i in range(len(self._pieces.spans))]
        velocity: Tensors = {"velocity": torch.cat([*parts, parts[0].new_zeros(BLOCK)])}
        return event._replace(tensors=joined(event.tensors, velocity))

    def land(self, landing: Landing, land: Callable[[Landing], None]) -> None:
        for own in self.blocks.landings(landing):
            land(own)
        tensors = self._method.shared_state.tensors
        for stand_in in self._replica.local.views[-1], tensors.weights, tensors.velocity:
            stand_in[-BLOCK:].zero_()

    def _checksums(self, read: Callable[[int], Tensor]) -> Tensor:
        sums = torch.zeros(len(self._pieces_of), dtype=torch.int64, device=self._workers.device)
        for index, span in enumerate(self._pieces.spans):
            sums[span.tensor] += Spans([read(index)], firsts=[span.start]).totals()[0]
        return self._workers.all_reduce(sums).int()
