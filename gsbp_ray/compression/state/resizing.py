"""Carries a run over to another number of replicas, with all that they had not sent yet."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from gsbp_ray.compression.checks.agreement import digest
from gsbp_ray.compression.gsbp.update_rule import SAVED_GAINS, UpdateRule
from gsbp_ray.compression.state.portable_state import State, on_the_host
from gsbp_ray.compression.state.upgrades import upgrade


def own_weights(saved: dict[str, Any]) -> list[Tensor]:
    """The local weights of a `saved` state, as copies in fp32."""
    weights = [tensor.to(torch.float32, copy=True) for tensor in saved["weights"]]
    for index, remainder in saved.get("remainders", {}).items():
        part = weights[index][remainder["start"] :][: len(remainder["values"])]
        part += remainder["values"] * (part != 0)
    return weights


def with_unsent(saved: dict[str, Any], share: float = 1) -> list[Tensor]:
    """Where the local weights of a `saved` state would take the shared ones.

    Under `gsbp`'s rule, a residual and the outer momentum both move the shared weights further
    than their own size. A round in flight has taken nothing from either yet. `sparseloco` keeps
    what it has not sent apart from the weights. Only a `share` of the residual counts.
    """
    state, notes, weights = saved["method"], saved.get("notes", {}), own_weights(saved)
    sizes = [len(tensor) for tensor in weights]
    if weights and "error" in state:
        torch._foreach_sub_(weights, state["error"].split(sizes))
    if "outer_momentum" not in notes or not saved["exchanges"]:
        return weights
    rule = UpdateRule(**{name: notes[name] for name in SAVED_GAINS if name in notes})
    tensors = zip(weights, state["shared_weights"].split(sizes), saved["edited"], strict=True)
    for local, shared, is_edited in tensors:
        if not is_edited:
            local += (rule.residual_gain * share - 1) * (local - shared)
    if rule.outer_momentum:
        for local, velocity in zip(weights, state["velocity"].split(sizes), strict=True):
            local -= rule.velocity_gain * velocity.float()
    return weights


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
        precise = torch.promote_types(mean.dtype, torch.float32)
        return mean.to(precise).lerp(value.to(precise), share)
    return mean
