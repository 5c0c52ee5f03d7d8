"""Wrappers such as SAM step inside methods of their own, and not in `step()`."""

import functools
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)


def with_exchange(
    method: Callable[..., Any],
    parameters: Collection[Tensor],
    stepping: Callable[[], AbstractContextManager[object]],
) -> Callable[..., Any]:
    """In the `method`, any optimizer's step on these `parameters` runs inside `stepping`."""

    @functools.wraps(method)
    def call(*arguments: Any, **keywords: Any) -> Any:
        ours, depth = set(parameters), 0

        def before(optimizer: Optimizer, *_: Any) -> None:
            nonlocal depth
            stepped = (p for group in optimizer.param_groups for p in group["params"])
            if not depth and ours.isdisjoint(stepped):
                return
            if not depth:
                step.enter_context(stepping())
            depth += 1

        def after(*_: Any) -> None:
            nonlocal depth
            if depth == 1:
                step.close()
            depth = max(depth - 1, 0)

        with (
            register_optimizer_step_pre_hook(before),
            register_optimizer_step_post_hook(after),
            ExitStack() as step,
        ):
            return method(*arguments, **keywords)

    return call
