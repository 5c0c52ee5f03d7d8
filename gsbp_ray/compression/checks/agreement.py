"""Checks that the ranks agree, with errors that say which rank differs and in what."""

from collections.abc import Iterable, Sequence
from itertools import compress, zip_longest

from torch import Tensor, nn

from gsbp_ray.compression.replica.buffers import saved_buffers
from gsbp_ray.compression.replica.checksums import checksums
from gsbp_ray.compression.replica.equalizing import differing_weights
from gsbp_ray.compression.replica.parameters import Parameters, describe
from gsbp_ray.compression.replica.rank_local import is_rank_local
from gsbp_ray.errors import RankMismatchError
from gsbp_ray.transport.channel import Channel


def require_same(channel: Channel, facts: dict[str, list[str]]) -> None:
    """Raise on every rank unless all hold the same lines under each topic."""
    first, *others = channel.gather_json(facts)
    for topic in facts:
        for rank, other in enumerate(others, start=1):
            if lines := first_difference(first[topic], other[topic]):
                raise RankMismatchError(
                    f"the ranks have different {topic}: "
                    f"rank 0 has {lines[0]}, rank {rank} has {lines[1]}"
                )


def first_difference(first: list[str], second: list[str]) -> tuple[str, str] | None:
    pairs = zip_longest(first, second, fillvalue="nothing more")
    return next((pair for pair in pairs if pair[0] != pair[1]), None)


def describe_model(model: nn.Module) -> list[str]:
    tensors = [*model.named_parameters(), *saved_buffers(model).items()]
    return [f"{name} {describe(tensor)}" for name, tensor in tensors if not is_rank_local(tensor)]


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


def require_same_weights(
    channel: Channel, model: nn.Module, parameters: Parameters, weights: Sequence[Tensor]
) -> None:
    """But for tables with a `max_norm`, which the first forward pass has edited already."""
    tables = (m for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    renormed = {table.weight for table in tables if table.max_norm}
    named = zip(parameters.names, parameters.tensors, strict=True)
    for name, tensor in compress(named, differing_weights(channel, weights)):
        if tensor not in renormed:
            raise RankMismatchError(
                f"the ranks have different weights in {name}. Load the same on all of them."
            )
