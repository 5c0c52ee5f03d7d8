"""Lets each replica take a local step, and then pulls the replicas' weights together."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from gsbp_ray.collective.links import Links
from gsbp_ray.compression.checks.agreement import digest, require_same
from gsbp_ray.compression.checks.weight_edits import EditWatch
from gsbp_ray.compression.method import WeightMethod
from gsbp_ray.compression.model.parameters import Parameters, to_host
from gsbp_ray.compression.model.sharding import reshard
from gsbp_ray.compression.settings import Settings
from gsbp_ray.compression.sync.base import Synchronizer, Update
from gsbp_ray.compression.sync.pipeline import Pipeline
from gsbp_ray.errors import SetupError
from gsbp_ray.spec.decisions import Decision

# Updates are judged relative to the learning rate, but never to less than this share of its peak.
RATE_FLOOR = 0.02


class WeightSynchronizer(Synchronizer):
    method: WeightMethod

    def __init__(
        self,
        model: nn.Module,
        parameters: Parameters,
        settings: Settings,
        links: Links,
        method: WeightMethod,
    ) -> None:
        super().__init__(model, parameters, settings, links)
        self.method, self.pipeline = method, Pipeline(method, settings, links)
        self._peak_rate = max(map(self._rate, ("lr", "initial_lr", "max_lr")))
        self._edits = EditWatch(model)
        self._loaded_digest: str | None = None

    @property
    def most_in_flight(self) -> int:
        return self.pipeline.plan.in_flight

    def step(self, update: Update) -> None:
        method, parameters, edits = self.method, self.parameters, self._edits
        if method.steps and method.residual_gain > 1:
            if edits.loaded:
                parameters.absorb_steps()
                method.note_load(parameters.weights())
            else:
                edits.warn_if_changed(parameters.views, method.residual_gain)
        self._update(update)

        rate = self._rate("lr")
        self._peak_rate = max(self._peak_rate, rate)
        with self._changing_weights():
            self.pipeline.after_step(parameters.weights(), max(rate, RATE_FLOOR * self._peak_rate))
        edits.loaded = False
        method.steps += 1
        self.steps += 1

    @contextmanager
    def shared_weights(self) -> Iterator[None]:
        # Before the first exchange, and where weights were just loaded, the model has them.
        if not self.method.steps or self._edits.loaded or self._set_aside or self._shows_shared:
            yield
            return
        own = [view.clone() for view in self.parameters.views]
        self._shows_shared = True
        try:
            torch._foreach_copy_(self.parameters.views, list(self.method.shared))
            reshard(self._model)
            yield
        finally:
            self._shows_shared = False
            self.parameters.refresh_views()
            torch._foreach_copy_(self.parameters.views, own)
            reshard(self._model)

    def load_local_state(self, state: dict[str, Any]) -> None:
        super().load_local_state(state)
        self._edits.remember(self.parameters.views)

    def drain(self) -> None:
        with self._changing_weights():
            self.pipeline.drain(self.parameters.weights())

    def decisions(self) -> list[Decision]:
        return self.pipeline.decisions

    def residual_norm(self) -> float:
        return self.method.residual_norm(self.parameters.weights()) if self.method.steps else 0.0

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "peak_rate": self._peak_rate,
            "rounds": self.pipeline.state_dict(),
            "notes": self.method.notes(),
        }

    def local_state(self) -> dict[str, Any]:
        if self._set_aside:
            return self._set_aside
        self.parameters.refresh_views()
        self.parameters.absorb_steps()
        weights = [to_host(tensor).float() for tensor in self.parameters.weights()]
        return super().local_state() | {"weights": weights, "loaded": self._edits.loaded}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._peak_rate = state["peak_rate"]
        self.parameters.refresh_views()
        self.parameters.make_masters()
        self.parameters.assign(state["weights"])
        self.pipeline.load_state_dict(state["rounds"])
        if not self.method.load_notes(state, self.parameters.weights()):
            self.pipeline.discard_in_flight()
            self.parameters.copy_masters_to_model()
        self._loaded_digest = self.parameters.digest()
        self._edits.loaded = state["loaded"]
        self._edits.remember(self.parameters.views)

    def continue_run(self, mean: dict[str, Any], steps: int) -> None:
        self._peak_rate = mean.get("peak_rate", self._peak_rate)
        self.pipeline.continue_run(mean.get("rounds", {}).get("decisions", []), steps)

    def _announce_stop(self) -> None:
        self.pipeline.announce_stop()

    def _flush(self) -> None:
        with self._changing_weights():
            self.pipeline.flush(self.parameters.weights())

    @contextmanager
    def _showing_global_weights(self, local: dict[str, Any]) -> Iterator[None]:
        parameters = self.parameters
        try:
            # Weights that are the same everywhere, as when a script goes back to its best, are
            # the global ones already.
            if len(set(self.links.world.gather_json(parameters.digest()))) > 1:
                parameters.assign(self.pipeline.global_weights(parameters.weights()))
            yield
        finally:
            parameters.refresh_views()
            parameters.assign(local["weights"])
            self._edits.loaded = local["loaded"]

    def _agree(self) -> None:
        super()._agree()
        method, parameters, world = self.method, self.parameters, self.links.world
        if method.steps == 0:
            parameters.make_masters()
            torch._foreach_copy_(method.shared, parameters.weights())
        require_same(world, {"weights": [f"the checksum {digest(method.shared)}"]})
        overwritten = method.steps > 0 and self._loaded_digest not in (None, parameters.digest())
        if any(world.gather_json(overwritten)):
            raise SetupError(
                "the model's weights were changed after the optimizer's state was loaded, which "
                "lost each rank's unsent updates. Load the model first and the optimizer last."
            )

    @contextmanager
    def _changing_weights(self) -> Iterator[None]:
        parameters = self.parameters
        with self.exchanging():
            parameters.refresh_views()  # some optimizers replace .data
            parameters.absorb_steps()
            landed = self.pipeline.landed
            yield
            if self.pipeline.landed != landed:
                parameters.copy_masters_to_model()
            if self.method.residual_gain > 1:
                self._edits.remember(parameters.views)

    def _rate(self, key: str) -> float:
        assert self.method.setup.optimizer is not None
        return max(float(group.get(key) or 0) for group in self.method.setup.optimizer.param_groups)
