"""Carries a run over to another number of replicas, with all that they had not sent yet."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from gsbp_ray.compression.kernels.wire import BLOCK
from gsbp_ray.compression.update_rule import UpdateRule


def add_what_is_owed(weights: Sequence[Tensor], mean: dict[str, Any]) -> None:
    """Turn the mean of the local weights into where the global ones were heading.

    Under `gsbp`'s rule, a residual and the outer momentum both move the global weights further
    than their own size. An exchange in flight has taken nothing from either yet.
    """
    if not mean.get("progress") or not mean["exchanges"]:
        return
    rule, state = UpdateRule(**mean["progress"]["rule"]), mean["method"]
    sizes = [len(tensor) for tensor in weights]
    for local, shared in zip(weights, state["global_weights"].split(sizes), strict=True):
        local += (rule.residual_gain - 1) * (local - shared.to(local.device))
    if rule.outer_momentum:
        rows = state["velocity"].split([-(-size // BLOCK) for size in sizes])
        for local, velocity in zip(weights, rows, strict=True):
            local -= rule.velocity_gain * velocity.flatten()[: len(local)].to(local.device)
