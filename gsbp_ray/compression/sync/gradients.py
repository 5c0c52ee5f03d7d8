"""Keeps the replicas identical, by giving them all the same gradient."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from gsbp_ray.compression.baselines.cast import Dense
from gsbp_ray.compression.checks.agreement import require_same_weights
from gsbp_ray.compression.method import GradientMethod
from gsbp_ray.compression.replica.equalizing import differing_weights, equalize_weights
from gsbp_ray.compression.replica.parameters import Parameters, to_host
from gsbp_ray.compression.replica.shards import Shards
from gsbp_ray.compression.settings import ExchangeSettings
from gsbp_ray.compression.sync.base import OptimizerStep, Synchronizer
from gsbp_ray.compression.sync.gradient_exchange import GradientExchange
from gsbp_ray.transport.links import Links


class GradientSynchronizer(Synchronizer):
    """A worker's steps under a method on gradients."""

    method: GradientMethod

    def __init__(
        self,
        model: nn.Module,
        parameters: Parameters,
        settings: ExchangeSettings,
        links: Links,
        method: GradientMethod,
        shards: Shards | None = None,
    ) -> None:
        super().__init__(model, parameters, settings, links, method, shards)
        self._exchange = GradientExchange(method)
        self._has_peers = links.membership.replicas > 1
        # In DDP, a plain all-reduce starts with the first bucket, before any status could.
        in_ddp, is_plain = method.setup.optimizer is None, type(method).average is Dense.average
        self.overlaps_backward = in_ddp and is_plain and not self.intra_replica

    @property
    def averages_gradients(self) -> bool:
        return self._has_peers or super().averages_gradients

    @contextmanager
    def stepping(self, update: OptimizerStep) -> Iterator[bool]:
        self.parameters.refresh_views()
        has_gradients = self._average_gradients(update)
        with self.method.around_optimizer_step():
            yield has_gradients
        self.steps += 1

    def residual_norm(self) -> float:
        return self.method.residual_norm()

    def state_dict(self) -> dict[str, Any]:
        held = {index: to_host(tensor) for index, tensor in self._exchange.held.items()}
        return super().state_dict() | self.method.tensors_to_save() | {"held": held}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.method.load_tensors(state)
        self._load_held(state)

    def continue_run(self, mean: dict[str, Any], weights: list[Tensor], steps: int) -> None:
        self.parameters.refresh_views()
        for view, values in zip(self.parameters.views, weights, strict=False):
            view.copy_(values)
        self.spread()
        if "buffers" in mean:
            self._load_buffers(mean["buffers"])
        self._load_held(mean)
        for name, tensor in self.method.state.items():
            if name in mean["method"] and mean["method"][name].shape == tensor.shape:
                tensor.copy_(mean["method"][name])

    def take_over(self, earlier: Synchronizer) -> None:
        """With what was not sent yet. The rest of a method's state starts afresh."""
        super().take_over(earlier)
        assert isinstance(earlier, GradientSynchronizer)
        places = {tensor: place for place, tensor in enumerate(self.parameters.tensors)}
        moved = {i: places[p] for i, p in enumerate(earlier.parameters.tensors) if p in places}
        self._exchange.held = {moved[i]: t for i, t in earlier._exchange.held.items() if i in moved}
        for name, flat in earlier.method.state.items():
            if flat.shape == (earlier.method.setup.size,):
                old = flat.split(earlier.method.setup.sizes)
                new = self.method.state[name].split(self.method.setup.sizes)
                for source, target in moved.items():
                    new[target].copy_(old[source])

    def _load_held(self, state: dict[str, Any]) -> None:
        held, device = state.get("held", {}), self.parameters.device
        self._exchange.held = {index: t.to(device, copy=True) for index, t in held.items()}

    def _announce_stop(self) -> None:
        if self.overlaps_backward:
            # Unlike an all-reduce, this gather cannot pass for a bucket of a rank that goes on.
            self.links.world.all_gather(torch.zeros(1, device=self.parameters.device))
        elif self._has_peers:
            self._exchange.announce_stop(self.links.control)

    def _keep_global_weights(self) -> None:
        """Weights differ only where the ranks' scripts have edited them differently."""
        self.parameters.refresh_views()
        views = self.parameters.views
        equalize_weights(self.links, views, edited=[True] * len(views))

    @contextmanager
    def _showing_global_weights(self, is_exact: bool, keeps_edits: bool) -> Iterator[None]:
        self.parameters.refresh_views()
        views = self.parameters.views
        unequal = list(compress(views, differing_weights(self.links.world, views)))
        own = [view.clone() for view in unequal]
        try:
            equalize_weights(self.links, unequal, edited=[True] * len(unequal))
            yield
        finally:
            for view, values in zip(unequal, own, strict=True):
                view.copy_(values)

    def _agree(self) -> None:
        super()._agree()
        if self.method.setup.optimizer is not None:  # DDP sees to this itself
            parameters = self.parameters
            parameters.refresh_views()
            require_same_weights(self.links.world, self._model, parameters, parameters.views)

    def _average(
        self, gradients: Sequence[Tensor], used: Sequence[bool], scaled: bool
    ) -> Sequence[bool]:
        used = super()._average(gradients, used, scaled)
        return self._exchange.average(gradients, used, scaled) if self._has_peers else used
