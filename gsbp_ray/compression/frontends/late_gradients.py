"""torch's fused SGD fails on a parameter whose first gradient comes after the others'."""

from typing import Any

import torch
from torch.optim import Optimizer

from gsbp_ray.compression.replica.optimizer_chain import members_of


def allow_late_gradients(optimizer: Optimizer) -> None:
    for member in members_of(optimizer):
        is_hooked = _start_momenta in member._optimizer_step_pre_hooks.values()
        if isinstance(member, torch.optim.SGD) and not is_hooked:
            member.register_step_pre_hook(_start_momenta)


def _start_momenta(optimizer: Optimizer, *_: Any) -> None:
    if len(optimizer.state) >= sum(len(group["params"]) for group in optimizer.param_groups):
        return  # all have had a gradient
    for group in optimizer.param_groups:
        if group.get("fused") and group["momentum"]:
            used = [p for p in group["params"] if p.grad is not None]
            late = [p for p in used if optimizer.state.get(p, {}).get("momentum_buffer") is None]
            for parameter in late if len(late) < len(used) else []:
                optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
