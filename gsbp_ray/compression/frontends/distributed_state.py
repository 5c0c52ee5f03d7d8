"""A `CompressedOptimizer`'s part in a checkpoint of `torch.distributed.checkpoint`."""

import os
import re
from typing import TYPE_CHECKING, Any

from gsbp_ray.compression.replica.shards import Shards
from gsbp_ray.compression.state import portable_state
from gsbp_ray.compression.state.portable_state import from_bytes, on_the_host, to_bytes
from gsbp_ray.errors import SetupError
from gsbp_ray.transport.membership import Membership

if TYPE_CHECKING:
    from gsbp_ray.compression.frontends.optimizer import CompressedOptimizer


class DistributedState:
    """Each rank's state goes under a key of its own, or torch would keep only one rank's."""

    def __init__(
        self,
        optimizer: "CompressedOptimizer",
        shards: Shards | None,
        membership: Membership,
        saved_at: str | os.PathLike | None,
    ) -> None:
        self._optimizer = optimizer
        own = shards and shards.workers
        self._shard = f"gsbp shard {own.rank} of {own.world_size}" if own else "gsbp whole"
        self._rank, self._ranks = membership.rank, membership.workers
        self._saved_ranks = None if saved_at is None else self._ranks_saved_at(saved_at)

    def state_dict(self) -> dict[str, bytes]:
        if self._saved_ranks in (None, self._ranks):
            own = b"" if self._saved_ranks else to_bytes(on_the_host(self._optimizer.state_dict()))
            return {self._key(self._rank, self._ranks): own}
        assert self._saved_ranks
        return {self._key(rank, self._saved_ranks): b"" for rank in range(self._saved_ranks)}

    def load_state_dict(self, state_dict: dict[str, bytes]) -> None:
        ranks = self._saved_ranks or self._ranks
        keys = (self._key(rank, ranks) for rank in range(ranks))
        states: list[Any] = [key in state_dict and from_bytes(state_dict[key]) for key in keys]
        self._optimizer.load_state_dict(portable_state.of_ranks(states))

    def _key(self, rank: int, ranks: int) -> str:
        return f"{self._shard}, rank {rank} of {ranks}"

    def _ranks_saved_at(self, path: str | os.PathLike) -> int:
        from torch.distributed.checkpoint import FileSystemReader  # slow to import

        for key in FileSystemReader(path).read_metadata().state_dict_metadata:
            if found := re.search(rf"{self._shard}, rank \d+ of (\d+)$", key):
                return int(found[1])
        raise SetupError(
            f"{path} holds no state of a CompressedOptimizer that was sharded like this one. "
            "The number of nodes may change, but not the number of shards in each."
        )
