"""Tensors that DDP is told to ignore. Each rank has its own, and trains them as it would alone."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from gsbp_ray.compression.replica.optimizer_chain import members_of

_MARK = "_ddp_ignored"  # as torch's own helper leaves it


def is_rank_local(tensor: Tensor) -> bool:
    return getattr(tensor, _MARK, False)


def keep_rank_local(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        setattr(tensor, _MARK, True)


def mark_ignored(model: nn.Module) -> None:
    """A script may have named them without that helper."""
    for module in model.modules():
        if names := set(vars(module).get("_ddp_params_and_buffers_to_ignore", ())):
            named = *module.named_parameters(), *module.named_buffers()
            keep_rank_local(tensor for name, tensor in named if name in names)


@contextmanager
def at_own_settings(optimizer: Optimizer, settings: Mapping[int, dict[str, Any]]) -> Iterator[None]:
    """Inside, they are in groups of their own. `settings` are the script's, by a group's id."""
    saved = [
        (member, group, group["params"])
        for member in members_of(optimizer)
        for group in member.param_groups
        if any(map(is_rank_local, group["params"]))
    ]
    for member, group, tensors in saved:
        group["params"] = [tensor for tensor in tensors if not is_rank_local(tensor)]
        own = {"params": list(filter(is_rank_local, tensors))}
        member.param_groups.append(group | settings[id(group)] | own)
    try:
        yield
    finally:
        for member, group, tensors in saved:
            group["params"] = tensors
            member.param_groups.pop()
