"""Lets each replica take a local step, and then pulls the replicas' weights together."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import compress
from typing import Any

import torch
from torch import Tensor, nn

from gsbp_ray.compression.method import WeightMethod
from gsbp_ray.compression.replica.edits import Edits
from gsbp_ray.compression.replica.equalizing import equalize_weights, on_any_rank
from gsbp_ray.compression.replica.parameters import Parameters, to_host
from gsbp_ray.compression.replica.saved_weights import SavedWeights, Writers
from gsbp_ray.compression.replica.sharding import reshard
from gsbp_ray.compression.replica.zeros import KeptZeros
from gsbp_ray.compression.settings import Settings
from gsbp_ray.compression.sync.base import Synchronizer, Update
from gsbp_ray.errors import NonFiniteError
from gsbp_ray.exchange.collective.exchange import Pipeline
from gsbp_ray.spec.decisions import Decision
from gsbp_ray.transport.links import Links

# Updates are judged relative to the learning rate, but never to less than this share of its peak.
RATE_FLOOR = 0.02
# An edit costs an exact exchange of its tensors. One that comes within so many steps of the last
# is the script's habit: from then on edits travel in the rounds, which stop amplifying them.
RARE_EDIT_STEPS = 500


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
        self._edits, self._zeros = Edits(parameters), KeptZeros()
        self._saved = SavedWeights(model, parameters, self._writers_of_global_weights)
        self._last_edit: int | None = None  # the step at which the replicas last heard of one
        self._has_diverged = False
        self._finished_at = 0  # after so many steps, this rank's weights were the global ones
        self._saved_by = links.membership.rank  # the rank whose state this one has loaded

    @contextmanager
    def stepping(self, update: Update) -> Iterator[bool]:
        method, edits = self.method, self._edits
        drift, step = method.drift, method.steps + 1
        with self.exchanging():
            self._saved.take_back()
            edits.note()
        with super().stepping(update) as has_gradients:
            if drift and has_gradients and drift.needs_gradients(step):
                update.adjust_gradients(partial(drift.correct, step, self.parameters.tensors))
            yield has_gradients
        rate = self._rate("lr")
        self._peak_rate = max(self._peak_rate, rate)
        with self._changing_weights() as weights:
            is_edited = edits.noted.any() if method.amplifies else None
            self.pipeline.after_step(weights, max(rate, RATE_FLOOR * self._peak_rate), is_edited)
            if drift and drift.is_due(step) and self.pipeline.await_round_of(step):
                with self.links.exchange.waiting.running():
                    drift.review(step, self.parameters.tensors, self.links.control)
        method.steps += 1

    @contextmanager
    def shared_weights(self) -> Iterator[None]:
        if not self.method.steps or self._set_aside or self._shows_shared:
            yield
            return
        self._saved.take_back()
        views, edited = self.parameters.views, self._edits.noted | self._edits.since_last_step()
        own = [view.clone() for view in views]
        self._shows_shared = True
        try:
            for index, view in enumerate(views):
                view.copy_(torch.where(edited[index], view, self.method.shared[index]))
                self._zeros.copy(index, own[index], view)
            reshard(self._model)
            yield
        finally:
            self._shows_shared = False
            self.parameters.refresh_views()
            torch._foreach_copy_(self.parameters.views, own)
            reshard(self._model)

    def drain(self) -> None:
        self._note_edits()
        with self._changing_weights() as weights:
            self.pipeline.drain(weights)

    def decisions(self) -> list[Decision]:
        return self.pipeline.decisions

    def residual_norm(self) -> float:
        return self.method.residual_norm(self.parameters.weights()) if self.method.steps else 0.0

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "peak_rate": self._peak_rate,
            "rounds": self.pipeline.state_dict(),
            "notes": self.method.notes(),
            "own_share": self.method.own_share(),
            "amplifies": self.method.amplifies,
            "zeros": self._zeros.state_dict(),
            "last_edit": self._last_edit,
        }

    def local_state(self) -> dict[str, Any]:
        if self._set_aside:
            return self._set_aside
        edited = self._look_between_steps()
        weights = [to_host(tensor).float() for tensor in self.parameters.weights()]
        return super().local_state() | {"weights": weights, "edited": edited}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._saved.take_back()
        super().load_state_dict(state)
        self._finished_at = 0
        self._saved_by = state["identity"]["place"]["rank"]
        self._peak_rate, self._last_edit = state["peak_rate"], state["last_edit"]
        self.method.amplifies, self._has_diverged = state["amplifies"], False
        self.parameters.refresh_views()
        self.parameters.make_masters()
        self.parameters.assign(state["weights"])
        self.pipeline.load_state_dict(state["rounds"])
        if not self.method.load_notes(state, self.parameters.weights()):
            self.pipeline.discard_in_flight()
            self.parameters.copy_masters_to_model()
        self._zeros.load_state_dict(state["zeros"], self.parameters.device)
        self._edits.load(state["edited"])

    def continue_run(self, mean: dict[str, Any], steps: int) -> None:
        self._peak_rate = mean.get("peak_rate", self._peak_rate)
        self.method.amplifies = mean.get("amplifies", True)
        self.pipeline.continue_run(mean.get("rounds", {}).get("decisions", []), steps)

    def take_over(self, earlier: Synchronizer) -> None:
        super().take_over(earlier)
        assert isinstance(earlier, WeightSynchronizer)
        self._peak_rate, self.method.amplifies = earlier._peak_rate, earlier.method.amplifies
        steps = earlier.pipeline.earlier_steps + earlier.method.steps
        self.pipeline.continue_run(earlier.decisions(), steps)

    def _announce_stop(self) -> None:
        if not self._has_diverged:
            with self._noting_divergence():
                self.pipeline.announce_stop()

    def _keep_global_weights(self) -> None:
        self._note_edits()
        if self._has_diverged:
            self.parameters.assign(self.method.shared)
        else:
            self.pipeline.discard_in_flight()
            self._equalize(range(len(self.method.shared)))
        self._edits.remember()
        self._finished_at = self.method.steps

    @contextmanager
    def _showing_global_weights(self, local: dict[str, Any]) -> Iterator[None]:
        parameters = self.parameters
        try:
            if self._has_diverged:
                parameters.assign(self.method.shared)
            else:
                edited = on_any_rank(self.links.world, local["edited"])
                with self._noting_divergence():
                    equalize_weights(self.links, parameters.weights(), edited)
                parameters.copy_masters_to_model()
            yield
        finally:
            parameters.refresh_views()
            parameters.assign(local["weights"])

    def _agree(self) -> None:
        super()._agree()
        method, parameters = self.method, self.parameters
        if method.steps:
            self._require_same_weights(method.shared)
            self._take_over_from_one_rank()
            return
        parameters.make_masters()
        self._require_same_weights(parameters.weights())
        self._equalize(range(len(method.shared)))
        self._edits.remember()

    def _take_over_from_one_rank(self) -> None:
        """Where all ranks have loaded the state that one of them saved, as under DDP."""
        savers = self.links.world.gather_json(self._saved_by)
        self._saved_by = self.links.membership.rank
        if savers != list(range(len(savers))):
            self._note_edits()
            writers, weights = self._writers_of_global_weights(), self.parameters.weights()
            self.pipeline.discard_in_flight()
            if self.method.drift:
                self.method.drift.forget()
            for write, tensor in zip(writers, weights, strict=True):
                if write:
                    write(tensor)
            self.parameters.copy_masters_to_model()
            self._edits.remember()

    def _writers_of_global_weights(self) -> Writers:
        """Only this rank's own values are sure to obey an edit, so an edited tensor keeps them."""
        if self.method.steps == self._finished_at or self._set_aside or self._shows_shared:
            return [None] * len(self.method.shared)
        self.parameters.refresh_views()
        write = partial(self._write_estimate, self.method.own_share())
        return [
            partial(write, index) if self._has_diverged or not edited else None
            for index, edited in enumerate(self._edits.listed())
        ]

    def _write_estimate(self, own_share: float, index: int, target: Tensor) -> None:
        """Of the replicas' mean, which is the shared weights and the mean of the residuals."""
        shared, own = self.method.shared[index], self.parameters.weights()[index]
        estimate = shared if self._has_diverged else shared.lerp(own, own_share)
        if not self._has_diverged:
            self._zeros.copy(index, own, estimate)
        target.copy_(estimate)

    def _look_between_steps(self) -> list[bool]:
        """Which tensors are edited. Their masters then hold what the script did."""
        self.parameters.refresh_views()
        self._saved.take_back()
        changed = self._edits.since_last_step()
        self.parameters.take_from_model(changed.tolist())
        return (self._edits.noted | changed).tolist()

    def _note_edits(self) -> None:
        self._edits.load(self._look_between_steps())

    def _equalize(self, chosen: Iterable[int]) -> None:
        """Those tensors start again from the replicas' exact mean. Nothing is in flight."""
        chosen, weights = list(chosen), self.parameters.weights()
        edited = on_any_rank(self.links.world, self._edits.noted.tolist())
        with self._noting_divergence():
            equalize_weights(self.links, [weights[i] for i in chosen], [edited[i] for i in chosen])
        self.parameters.copy_masters_to_model()
        self.method.restart(weights, chosen)
        self._edits.noted.zero_()
        self._zeros.find(weights, chosen)

    def _answer_edit(self) -> None:
        edited = on_any_rank(self.links.world, self._edits.noted.tolist())
        chosen = list(compress(range(len(edited)), edited))
        self._equalize(chosen)
        if self._last_edit is not None and self.steps - self._last_edit < RARE_EDIT_STEPS:
            self.method.amplifies = False
        self._last_edit = self.steps
        self.pipeline.resume()

    @contextmanager
    def _changing_weights(self) -> Iterator[list[Tensor]]:
        parameters = self.parameters
        with self.exchanging(), self._noting_divergence():
            parameters.refresh_views()  # some optimizers replace .data
            parameters.absorb_steps()
            landed = self.pipeline.landed
            with self._zeros.kept(weights := parameters.weights()):
                yield weights
            if self.pipeline.is_interrupted:
                self._answer_edit()
            elif self.pipeline.landed != landed:
                parameters.copy_masters_to_model()
            self._edits.remember()

    @contextmanager
    def _noting_divergence(self) -> Iterator[None]:
        """From then on, the global weights are the shared ones, which NaN never reaches."""
        try:
            yield
        except NonFiniteError:
            self._has_diverged = True
            raise

    def _rate(self, key: str) -> float:
        assert self.method.setup.optimizer is not None
        return max(float(group.get(key) or 0) for group in self.method.setup.optimizer.param_groups)
