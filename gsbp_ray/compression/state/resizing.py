"""Carries a run over to another number of replicas, with all that they had not sent yet."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor

from gsbp_ray.compression.checks.agreement import digest
from gsbp_ray.compression.gsbp.kernels.wire import BLOCK
from gsbp_ray.compression.state.portable_state import State, on_the_host
from gsbp_ray.compression.state.upgrades import upgrade


def fold_in_unsent(weights: Sequence[Tensor], saved: dict[str, Any], share: float = 1) -> None:
    """Turn the local weights of a `saved` state into where they would take the global ones.

    Under `gsbp`'s rule, a residual and the outer momentum both move the global weights further
    than their own size. A round in flight has taken nothing from either yet. `sparseloco` keeps
    what it has not sent apart from the weights. Only a `share` of the residual counts.
    """
    state, notes, sizes = saved["method"], saved.get("notes", {}), [len(w) for w in weights]
    if weights and "error" in state:
        for local, error in zip(weights, state["error"].split(sizes), strict=True):
            local -= error.to(local.device)
    if "outer_momentum" not in notes or not saved["exchanges"]:
        return
    momentum = notes["outer_momentum"]
    gain = 1 / (notes["stride"] * (1 - momentum))
    tensors = zip(weights, state["global_weights"].split(sizes), saved["edited"], strict=True)
    for local, shared, is_edited in tensors:
        if not is_edited:
            local += (gain * share - 1) * (local - shared.to(local.device))
    if momentum:
        rows = state["velocity"].split([-(-size // BLOCK) for size in sizes])
        for local, velocity in zip(weights, rows, strict=True):
            local -= (
                momentum**2 / (1 - momentum) * velocity.flatten()[: len(local)].to(local.device)
            )


def mean_of_portable(states: list[State], our_part: Callable[[State], State]) -> State:
    """`mean_state` of a portable state's ranks, which stay as they are."""
    is_joined = len(states) > upgrade(our_part(states[0]))["identity"]["place"]["replicas"]
    return mean_state(map(on_the_host, states), our_part if is_joined else None)


def mean_state(
    states: Iterator[dict[str, Any]], our_part: Callable[[dict[str, Any]], dict[str, Any]] | None
) -> dict[str, Any]:
    """The mean of each floating-point tensor, and else the first state's value.

    Where workers were joined into replicas, `our_part` finds the method's state in a rank's.
    """
    if our_part:
        states = _one_for_each_replica(states, our_part)
    mean = next(states)
    for count, state in enumerate(states, start=2):
        mean = _moved_towards(mean, state, 1 / count)
    return mean


def _one_for_each_replica(
    states: Iterator[dict[str, Any]], our_part: Callable[[dict[str, Any]], dict[str, Any]]
) -> Iterator[dict[str, Any]]:
    """A replica's workers hold the same residual, and replicas may differ in size."""
    seen = set()
    for state in states:
        own = our_part(state)
        tensors = [t.flatten().float() for t in (*own.get("weights", []), *own["method"].values())]
        if (checksum := digest(tensors) if tensors else None) not in seen:
            seen.add(checksum)
            yield state


def _moved_towards(mean: Any, value: Any, share: float) -> Any:
    if isinstance(mean, dict):
        # A parameter that only some ranks have stepped has optimizer state only there.
        both = {key: _moved_towards(mean[key], value[key], share) for key in mean if key in value}
        return mean | value | both
    if isinstance(mean, list):
        return [_moved_towards(*pair, share) for pair in zip(mean, value, strict=True)]
    if isinstance(mean, Tensor) and mean.is_floating_point():
        return mean.lerp(value, share)
    return mean
