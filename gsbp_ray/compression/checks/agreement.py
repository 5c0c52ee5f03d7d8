"""Checks that the ranks agree, with errors that say which rank differs and in what."""

from collections.abc import Iterable, Sequence
from itertools import zip_longest

from torch import Tensor

from gsbp_ray.collective.channel import Channel
from gsbp_ray.compression.model.checksums import checksums
from gsbp_ray.errors import RankMismatchError


def require_same(channel: Channel, facts: dict[str, list[str]]) -> None:
    """Raise on every rank unless all hold the same lines under each topic."""
    first, *others = channel.gather_json(facts)
    for topic in facts:
        for rank, other in enumerate(others, start=1):
            for ours, theirs in zip_longest(first[topic], other[topic], fillvalue="nothing more"):
                if ours != theirs:
                    raise RankMismatchError(
                        f"the ranks have different {topic}: "
                        f"rank 0 has {ours}, rank {rank} has {theirs}"
                    )


def digest(tensors: Iterable[Tensor]) -> str:
    """One checksum of all the tensors' bits, the same on any device."""
    return f"{hash(tuple(checksums(list(tensors)).tolist())) % 2**32:08x}"


def name_ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}"


def uneven_steps(who: str, steps: int) -> RankMismatchError:
    return RankMismatchError(
        f"{who} stopped after {steps} steps while others went on. Did it run out of data, or enter "
        "global_weights() alone? All ranks must take the same number of steps."
    )
