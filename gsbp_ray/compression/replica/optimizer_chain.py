"""Several optimizers as one, so that they share a step and a budget of bytes."""

from collections import ChainMap
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.optim import Optimizer

from gsbp_ray.errors import SetupError


class OptimizerChain(Optimizer):
    """Its parameter groups are the members' own, so a scheduler may hold any of them."""

    def __init__(self, members: Sequence[Optimizer]) -> None:
        self.members = list(members)
        if not all(isinstance(member, Optimizer) for member in self.members):
            raise SetupError("CompressedOptimizer takes an optimizer, or a list of them")
        try:
            super().__init__(self.param_groups, {})
        except ValueError as error:
            raise SetupError(f"these optimizers cannot be joined: {error}") from error
        del self.param_groups, self.state  # the members' own can change

    def __getattr__(self, name: str) -> Any:
        if name == "param_groups":
            return [group for member in self.members for group in member.param_groups]
        if name == "state":
            return ChainMap(*(member.state for member in self.members))
        raise AttributeError(name)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if "param_groups" not in vars(self):
            raise SetupError("add the group to that optimizer of the list which is to train it")
        super().add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        for member in self.members:
            member.step()
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        for member in self.members:
            member.zero_grad(set_to_none)

    def state_dict(self) -> dict[str, Any]:
        return {"optimizers": [member.state_dict() for member in self.members]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        if (count := len(state_dict.get("optimizers", [None]))) != len(self.members):
            raise SetupError(f"this state is of {count} optimizers, and not {len(self.members)}")
        for member, state in zip(self.members, state_dict["optimizers"], strict=True):
            member.load_state_dict(state)


def members_of(optimizer: Optimizer) -> list[Optimizer]:
    return optimizer.members if isinstance(optimizer, OptimizerChain) else [optimizer]
