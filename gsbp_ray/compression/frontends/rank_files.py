"""The ranks' own states beside a trainer's checkpoint, with which its resume is exact.

The checkpoint itself is as under DDP, so these files are all that grows with the replicas. They
cross no link of ours, and may be deleted.
"""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from gsbp_ray.compression.state.portable_state import State, on_the_host
from gsbp_ray.compression.sync.base import Synchronizer

logger = logging.getLogger(__name__)

FORMAT = 1
# What differs between the workers of a replica that all hold the whole state.
_OF_EACH_WORKER = "identity", "buffers", "bytes", "seconds"


def write(
    synchronizer: Synchronizer, own: Callable[[], State], is_alike: bool, weights: str, stem: Path
) -> None:
    """`weights` is the digest of those in the checkpoint. A replica's workers may be alike."""
    membership, state = synchronizer.links.membership, own()
    first = membership.groups[membership.replica][0]
    content: dict[str, Any] = {"format": FORMAT, "weights": weights, "place": _place(synchronizer)}
    if is_alike and membership.rank != first:
        content |= {"like": first, "state": {key: state["gsbp"][key] for key in _OF_EACH_WORKER}}
    else:
        content["state"] = on_the_host(state) if synchronizer.shards else state
    path = _path(stem, synchronizer, membership.rank)
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save(content, draft := path.with_suffix(".draft"))
    draft.replace(path)


def read(synchronizer: Synchronizer, weights: str, stem: Path) -> State | None:
    """This rank's state, if all ranks find theirs for these weights. All of them call it."""

    def of_rank(rank: int) -> Any:
        if not (path := _path(stem, synchronizer, rank)).exists():
            return None
        content = torch.load(path, "cpu", weights_only=True, mmap=True)
        found = content["format"], content["weights"], content["place"]
        if found != (FORMAT, weights, _place(synchronizer)):
            return None
        if "like" not in content:
            return content["state"]
        first = of_rank(content["like"])
        return first and first | {"gsbp": first["gsbp"] | content["state"]}

    state = of_rank(synchronizer.links.membership.rank)
    if all(synchronizer.gather_from_all(state is not None)):
        return state
    if synchronizer.is_first_worker:
        logger.warning(
            "This checkpoint has no states of ranks like these, so the run goes on from its "
            "global weights and its one optimizer state."
        )
    return None


def _place(synchronizer: Synchronizer) -> list[Any]:
    shards = synchronizer.shards
    groups = [list(ranks) for ranks in synchronizer.links.membership.groups]
    return [groups, shards.workers.world_size if shards else 1]


def _path(stem: Path, synchronizer: Synchronizer, rank: int) -> Path:
    shard = f"-shard-{shards.workers.rank}" if (shards := synchronizer.shards) else ""
    return stem.with_name(f"{stem.name}-rank-{rank}{shard}.pt")
