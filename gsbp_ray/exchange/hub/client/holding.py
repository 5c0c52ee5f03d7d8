"""What a site's first worker reads of the replica for its hub, if each worker holds it all."""

from collections.abc import Iterable, Mapping
from itertools import compress
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from gsbp_ray.compression.checks.status import HEADER_BYTES
from gsbp_ray.compression.gsbp.kernels import wire
from gsbp_ray.compression.gsbp.kernels.arguments import Header
from gsbp_ray.compression.gsbp.method import Gsbp
from gsbp_ray.compression.replica.checksums import weight_checksums
from gsbp_ray.compression.replica.replica import Replica
from gsbp_ray.exchange.hub.state import checksum_of, in_fewest_bytes
from gsbp_ray.transport.tensor_files import LazyTensors

if TYPE_CHECKING:
    from gsbp_ray.exchange.hub.client.follower import Follower


class Holding:
    """Tensors are known by their places in the run."""

    def __init__(self, follower: "Follower", method: Gsbp) -> None:
        self._follower, self._method = follower, method

    @property
    def _replica(self) -> Replica:
        return self._follower.replica

    # All workers call these.

    def on_any_worker(self, flag: Tensor) -> Tensor:
        return flag

    def checksums(self) -> list[int]:
        replica = self._replica
        return torch.cat([weight_checksums([replica.values(i)]) for i in replica.indices]).tolist()

    def shared_checksum(self) -> int:
        return checksum_of(self._method.shared_state)

    # The first worker calls these.

    def edited(self) -> list[int]:
        return list(compress(self._replica.indices, self._replica.edits.noted.tolist()))

    def weights(self, indices: Iterable[int]) -> Mapping[int, Tensor]:
        return in_fewest_bytes(LazyTensors.of(indices, self.weight))

    def weight(self, index: int) -> Tensor:
        return self._replica.values(index, bool(self._replica.edits.noted[index]))

    def frozen(self, place: int) -> Tensor:
        """By its place among the model's parameters."""
        return self._follower.model_parameters()[place]

    def sample(self) -> Tensor:
        assert self._method.drift
        return self._method.drift.sample(self._replica.parameters.tensors, self._method.rule)

    def encode(self, bits: int, uses_gain: int, *, drawn: Tensor, checksum: Tensor) -> Tensor:
        """A row with a header and the records."""
        length = HEADER_BYTES + len(drawn) * wire.record_size(bits)
        row = torch.zeros(1, length, dtype=torch.uint8, device=drawn.device)
        is_edited = self.on_any_worker(self._replica.edits.is_any_noted) if uses_gain else None
        header = Header(row, checksum, 0, is_edited)
        self._method.encode_blocks(bits, drawn, self._replica.local, header)
        return row
