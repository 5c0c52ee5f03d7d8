"""Keeps the replicas identical, by giving them all the same gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from gsbp_ray.collective.links import Links
from gsbp_ray.compression.baselines.cast import Dense
from gsbp_ray.compression.checks.agreement import require_same
from gsbp_ray.compression.method import GradientMethod
from gsbp_ray.compression.model.parameters import Parameters, to_host
from gsbp_ray.compression.settings import Settings
from gsbp_ray.compression.sync.base import Synchronizer, Update
from gsbp_ray.compression.sync.gradient_exchange import GradientExchange


class GradientSynchronizer(Synchronizer):
    method: GradientMethod

    def __init__(
        self,
        model: nn.Module,
        parameters: Parameters,
        settings: Settings,
        links: Links,
        method: GradientMethod,
    ) -> None:
        super().__init__(model, parameters, settings, links)
        self.method = method
        self._exchange = GradientExchange(method)
        self._has_peers = links.membership.replicas > 1
        # In DDP, a plain all-reduce starts with the first bucket, before any status could.
        in_ddp, is_plain = method.setup.optimizer is None, type(method).average is Dense.average
        self.overlaps_backward = in_ddp and is_plain and not self.intra_replica

    @property
    def averages_gradients(self) -> bool:
        return self._has_peers or super().averages_gradients

    def step(self, update: Update) -> None:
        self._update(update)
        self.steps += 1

    def residual_norm(self) -> float:
        return self.method.residual_norm()

    def state_dict(self) -> dict[str, Any]:
        held = {index: to_host(tensor) for index, tensor in self._exchange.held.items()}
        return super().state_dict() | {"held": held}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._load_held(state)

    def continue_run(self, mean: dict[str, Any], steps: int) -> None:
        self._load_held(mean)
        for name, tensor in self.method.state.items():
            if name in mean["method"] and mean["method"][name].shape == tensor.shape:
                tensor.copy_(mean["method"][name])

    def _load_held(self, state: dict[str, Any]) -> None:
        held, device = state.get("held", {}), self.parameters.device
        self._exchange.held = {index: t.to(device, copy=True) for index, t in held.items()}

    def _announce_stop(self) -> None:
        if self.overlaps_backward:
            # Unlike an all-reduce, this gather cannot pass for a bucket of a rank that goes on.
            self.links.world.all_gather(torch.zeros(1, device=self.parameters.device))
        elif self._has_peers:
            self._exchange.announce_stop(self.links.control)

    def _agree(self) -> None:
        super()._agree()
        if self.method.setup.optimizer is not None:  # DDP sees to this itself
            require_same(
                self.links.world, {"weights": [f"the checksum {self.parameters.digest()}"]}
            )

    def _average(
        self, gradients: Sequence[Tensor], used: Sequence[bool], scaled: bool
    ) -> Sequence[bool]:
        used = super()._average(gradients, used, scaled)
        return self._exchange.average(gradients, used, scaled) if self._has_peers else used
