"""Lets each replica take a local step, and then pulls the replicas' weights together."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from gsbp_ray.compression.gsbp.update_rule import at_rates
from gsbp_ray.compression.replica.buffers import saved_buffers
from gsbp_ray.compression.replica.checksums import weight_checksums
from gsbp_ray.compression.replica.equalizing import broadcast_tensors
from gsbp_ray.compression.replica.parameters import Parameters, to_host
from gsbp_ray.compression.replica.sharding import reshard
from gsbp_ray.compression.replica.shards import Shards
from gsbp_ray.compression.rounds.exchange import Exchange
from gsbp_ray.compression.settings import ExchangeSettings
from gsbp_ray.compression.stats import Stats
from gsbp_ray.compression.sync.base import OptimizerStep, Synchronizer
from gsbp_ray.compression.sync.evaluation_mode import EvaluationMode
from gsbp_ray.spec.decisions import Decision
from gsbp_ray.transport.links import Links


class WeightSynchronizer(Synchronizer):
    """A replica's steps under a method on weights, in a cluster or as a site."""

    def __init__(
        self,
        model: nn.Module,
        parameters: Parameters,
        settings: ExchangeSettings,
        links: Links,
        exchange: Exchange,
        shards: Shards | None = None,
    ) -> None:
        super().__init__(model, parameters, settings, links, exchange.method, shards)
        self._has_begun = False
        self.exchange = exchange
        self._evaluation: EvaluationMode | None = None

    def follow_evaluation_mode(self) -> None:
        # A rank may evaluate alone, and then lacks the others' tensors.
        if self.links.membership.replicas > 1 and self.stepped is self.parameters:
            replica, world = self.exchange.replica, self.links.world
            self._evaluation = EvaluationMode(self._model, replica, self.exchange.method, world)

    @contextmanager
    def stepping(self, update: OptimizerStep) -> Iterator[bool]:
        exchange, method = self.exchange, self.exchange.method
        optimizer = method.setup.optimizer
        assert optimizer is not None
        rates = exchange.begin_step(self.steps)
        if not self._has_begun:  # a hub may have undone what the script has loaded
            self._has_begun = True
            self.spread()
        if rates is None:
            yield False
            return
        replica, drift, step = exchange.replica, method.drift, method.steps + 1
        with self.codec_time.running():
            if self._evaluation:
                self._evaluation.begin_step()
            replica.begin_step()
        has_gradients = self._average_gradients(update)
        if drift and has_gradients and drift.needs_gradients(step):
            update.adjust_gradients(partial(drift.correct, step, replica.parameters))

        rates = () if self.has_idle_ranks and self.links.membership.replicas > 1 else rates
        with at_rates(optimizer, rates), method.around_optimizer_step():
            yield has_gradients
        self.steps += 1
        with self.codec_time.running():
            exchange.end_step(self.steps)
            self.spread()
        method.steps += 1

    @contextmanager
    def shared_weights(self) -> Iterator[None]:
        replica = self.exchange.replica
        if replica.holds_the_mean or replica.is_set_aside:
            yield
            return
        try:
            with replica.setting_aside():
                self._shows_shared = True
                replica.show_estimate(own_share=0)
                self.spread()
                reshard(self._model)
                yield
        finally:
            self._shows_shared = False
            reshard(self._model)
        self.spread()

    def drain(self) -> None:
        with self.codec_time.running():
            self.exchange.drain()
            self.spread()

    def decisions(self) -> list[Decision]:
        return [decision.copy() for decision in self.exchange.decisions()]

    def residual_norm(self) -> float:
        return self.exchange.replica.residual_norm() if self.method.steps else 0.0

    def stats(self) -> Stats:
        return self.exchange.totals(super().stats(), self._trained_values)

    def buffers_to_save(self) -> list[Tensor]:
        if not (own := self._evaluation and self._evaluation.own_statistics):
            return super().buffers_to_save()
        return [to_host(own.get(each, each)) for each in saved_buffers(self._model).values()]

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | self.exchange.state_dict()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.exchange.load_state_dict(state)
        self.spread()

    def continue_run(self, mean: dict[str, Any], weights: list[Tensor], steps: int) -> None:
        self.exchange.replica.assign(weights)
        self._load_buffers(mean["buffers"])
        self.skip_to(self.exchange.continue_run(mean, steps))
        self.spread()

    def take_over(self, earlier: Synchronizer) -> None:
        super().take_over(earlier)
        assert isinstance(earlier, WeightSynchronizer)
        self.exchange.take_over(earlier.exchange)
        if earlier._evaluation:
            earlier._evaluation = None
            self.follow_evaluation_mode()

    def _agree(self) -> None:
        super()._agree()
        self.exchange.agree()

    def _announce_stop(self) -> None:
        self.exchange.announce_stop()
        if self._evaluation:
            self._evaluation.leave()

    def _keep_global_weights(self) -> None:
        self.exchange.finish(self.steps)

    @contextmanager
    def _showing_global_weights(self, is_exact: bool, keeps_edits: bool) -> Iterator[None]:
        replica = self.exchange.replica
        with replica.setting_aside(keeps_edits):
            self.exchange.show_mean(is_exact)
            if keeps_edits:
                replica.note_shown()
            with self.exchange.showing_frozen_mean():
                yield
            if keeps_edits and not (self.shards and not self.shards.counterparts):
                self.parameters.refresh_views()
                broadcast_tensors(self.links.world, self.parameters.views, weight_checksums)
