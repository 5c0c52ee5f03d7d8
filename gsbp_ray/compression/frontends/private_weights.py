"""Finds an optimizer that steps on weights of its own, and so would undo every exchange."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.optim import Optimizer

from gsbp_ray.compression.replica.optimizer_chain import members_of
from gsbp_ray.compression.replica.replica import Replica
from gsbp_ray.errors import SetupError

# Several, since a loss scale may skip one. By the first, any copy has been made.
_TRIED_AFTER, _VALUES, _AMONG = (3, 7, 15, 31, 63), 16, 4096


def is_trial_due(optimizer: Optimizer, steps: int) -> bool:
    if steps not in _TRIED_AFTER:
        return False
    return not all(
        type(each).__module__.startswith("torch.optim.") for each in members_of(optimizer)
    )


@contextmanager
def halving_some_weights(optimizer: Optimizer, replica: Replica) -> Iterator[None]:
    """Around its step: raise if that brings them back. They sit this one step out."""
    tensors = replica.parameters.tensors
    used = [index for index in replica.indices if tensors[index].grad is not None]
    largest = sorted(used, key=lambda index: -tensors[index].numel())[:8]
    # The largest values, beside which a step is small. Halving keeps within a bound or a mask.
    index = max(
        largest, key=lambda i: float(replica.local.views[i][:_AMONG].abs().max()), default=0
    )
    with replica.lock:
        values = replica.local.views[index].data[:_AMONG]
        places = values.abs().topk(min(_VALUES, len(values))).indices
        before = values[places]
        values[places] = before / 2
        try:
            yield
        finally:
            replica.parameters.refresh_views()
            values = replica.parameters.views[index].data
            after, values[places] = values[places], before
    if len(places) == _VALUES and torch.all((after - before).abs() < before.abs() / 8):
        raise refusal(optimizer)


def is_schedule_free(optimizer: Optimizer) -> bool:
    """No trial finds one, since it undoes only a share in each step."""
    return "ScheduleFree" in type(optimizer).__name__ or "train_mode" in optimizer.param_groups[0]


def refusal(optimizer: Optimizer, kind: str = "") -> SetupError:
    return SetupError(
        f"{type(optimizer).__name__}{kind} keeps weights of its own, and writes them over what the "
        "ranks have exchanged. Use an optimizer that updates the model's own, such as torch's "
        "AdamW, or a method that exchanges gradients, such as powersgd."
    )
