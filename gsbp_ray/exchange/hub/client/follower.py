"""Applies a hub's entries to one worker of a site."""

from collections.abc import Mapping
from threading import Condition
from typing import Any

import torch
from torch import Tensor, nn

from gsbp_ray.compression.gsbp.data_check import Survey
from gsbp_ray.compression.gsbp.kernels.arguments import Landing, Mean
from gsbp_ray.compression.gsbp.method import Gsbp, records_in
from gsbp_ray.compression.gsbp.update_rule import UpdateRule
from gsbp_ray.compression.replica.buffers import saved_buffers
from gsbp_ray.compression.replica.parameters import Parameters, layout_of, spell_layout
from gsbp_ray.compression.replica.replica import Replica
from gsbp_ray.errors import SetupError
from gsbp_ray.exchange.hub.client.holding import Holding
from gsbp_ray.exchange.hub.client.participant import Event, Reading, Revert
from gsbp_ray.exchange.hub.client.sharded_holding import ShardedHolding
from gsbp_ray.exchange.hub.protocol import messages as m
from gsbp_ray.exchange.hub.state import (
    SCALES,
    Tensors,
    block_count_of,
    buffers_in,
    load_snapshot,
    plan_of,
    rate_of,
    sizes_of,
    weights_in,
    widths_of,
)
from gsbp_ray.transport.channel import Channel
from gsbp_ray.transport.tensor_files import LazyTensors


class Follower:
    """A worker's replica and method, as of the last entry that it has applied.

    The replica has the run's tensors in the run's order. That may be more than the script trains,
    if another site has unfrozen them first.
    """

    def __init__(
        self,
        model: nn.Module,
        parameters: Parameters,
        method: Gsbp,
        rules: list[UpdateRule],
        lock: Condition,
        widths: list[int],
        workers: Channel | None,
    ) -> None:
        """`rules` are those that the run may have. With `workers`, the parameters are pieces."""
        self._model, self._method, self._rules = model, method, rules
        self._trained, self._widths, self._blocks = parameters.whole, widths, 0
        self.replica = Replica(model, parameters, method, lock)
        self.run: m.RunDescription | None = None  # until it has started
        self.progress, self.is_finished = m.Progress(), False
        self.decisions: list[Any] = []
        self._final_buffers: Tensors = {}
        self._plans: list[m.Plan] = []  # of the open rounds
        self._incarnation = -1
        self.holding = Holding(self, method)
        self.sharded: ShardedHolding | None = None
        if workers:
            self.holding = self.sharded = ShardedHolding(self, method, widths, workers)

    def model_parameters(self) -> list[nn.Parameter]:
        return list(self._model.parameters())

    def train(self, parameters: Parameters) -> None:
        """The script trains these from now on."""
        self._trained = parameters.whole
        assert self.run
        self._arrange(self.run)

    def apply(self, event: Event) -> None:
        message, tensors, plan = self.sharded.localized(event) if self.sharded else event
        match message:
            case m.Admitted():
                self._incarnation, self._method.replicas = message.incarnation, message.sites
            case Reading():
                getattr(self.holding, message.method)(*message.numbers, **tensors)
            case Revert():
                self.replica.return_to_shared(message.indices)
            case m.Snapshot():
                self._adopt(message, tensors)
            case m.Entry():
                self._plans = self._plans[bool(plan) :] + message.opens
                self.decisions += [message.decision] if message.decision else []
                if message.run:
                    self._arrange(message.run)
                self._advance(message.progress, tensors)
                if plan:
                    self._land(message, plan, tensors)
                elif weights := weights_in(tensors):
                    self.replica.restart(self._on_device(weights))
                if message.kind == "final":
                    self._finish(tensors)

    def restore_final_buffers(self) -> None:
        for name, buffer in saved_buffers(self._model).items() if self.is_finished else ():
            buffer.data.copy_(self._final_buffers.get(name, buffer))

    def _adopt(self, snapshot: m.Snapshot, tensors: Tensors) -> None:
        # The kernels follow raw addresses, so a site takes only a rule's gains on the hub's word.
        if not any(map((rule := UpdateRule(**snapshot.run.rule)).has_layout_of, self._rules)):
            raise SetupError("the hub's run has an update rule that this site would not choose")
        is_first, state = self.run is None, self._method.shared_state
        state.rule, self._plans, self.decisions = rule, snapshot.open, list(snapshot.decisions)
        self._arrange(snapshot.run)
        replica = self.replica
        if is_first:  # the snapshot leaves out those that are the same here
            state.restart({index: replica.values(index) for index in replica.indices})
        load_snapshot(state, tensors)
        self._advance(snapshot.progress, tensors)
        if is_first or snapshot.is_final:
            replica.adopt(dict(enumerate(state.weights)))
        else:
            replica.return_to_shared(replica.indices)
        if snapshot.is_final:
            self._finish(tensors)

    def _advance(self, progress: m.Progress, tensors: Tensors) -> None:
        method, earlier, self.progress = self._method, self.progress, progress
        method.uses_gain = progress.uses_gain
        if self._plans:
            method.configure(plan_of(self._plans[0]))
        if method.drift:
            method.drift.adopt(Survey(*progress.survey), tensors.get(SCALES))
            if progress.drift_resets != earlier.drift_resets:
                method.drift.forget()

    def _land(self, entry: m.Entry, plan: m.Plan, tensors: Tensors) -> None:
        method, sent, weight = self._method, tensors.get("sent"), 1.0
        if sent is not None:
            sent = records_in(sent, method.shared_state.rule.bits_at(plan_of(plan)))
            weight = entry.weights[entry.parts.index(self._incarnation)] if entry.weights else 1
        landing = Landing(
            tensors["drawn"], Mean(tensors["terms"], tuple(entry.shares) or (1.0,)), sent
        )
        rate = rate_of(plan, entry.progress, method.setup.device)

        def land(own: Landing) -> None:
            share = plan.blocks / self._blocks
            method.land_blocks(plan_of(plan), own, self.replica.local, rate, share, weight)

        self.sharded.land(landing, land) if self.sharded else land(landing)

    def _arrange(self, run: m.RunDescription) -> None:
        """Make the replica of the run's tensors, with a stand-in for any that the script lacks."""
        earlier, self.run, self._blocks = self.replica, run, block_count_of(run)
        if self.sharded:
            if (run.names, widths_of(run)) != ([*self._trained], self._widths):
                raise SetupError(
                    "the hub's run has gained tensors, or began under an earlier release, and a "
                    "site whose workers hold shards cannot follow that"
                )
            return
        held = dict(zip(earlier.parameters.names, earlier.parameters.tensors, strict=True))
        own: Mapping[str, Any] = dict(self._model.named_parameters()) | self._trained
        named: list[Any] = []
        for name, layout, size in zip(run.names, run.layouts, sizes_of(run), strict=True):
            if name in own and layout_of(own[name]) | {"width": 0} != layout | {"width": 0}:
                raise SetupError(
                    f"the sites have different models: the run has {name} {spell_layout(layout)}, "
                    f"and this site has {spell_layout(layout_of(own[name]))}"
                )
            tensor = own.get(name, held.get(name))
            if tensor is None:
                tensor = nn.Parameter(torch.zeros(size, device=earlier.parameters.device), False)
            named.append((name, tensor))
        is_new = [held.get(name) is not tensor for name, tensor in named]
        is_cut_alike = widths_of(run) == earlier.local.widths
        if run.names == earlier.parameters.names and is_cut_alike and not any(is_new):
            return
        parameters = Parameters(named, trained=range(len(named)))
        self._method.resize(parameters.shapes, widths_of(run))
        self.replica = Replica(self._model, parameters, self._method, earlier.lock)
        self.replica.take_over(earlier)
        made = [index for index, name in enumerate(run.names) if name in held and is_new[index]]
        self.replica.return_to_shared(made)

    def _on_device(self, weights: Mapping[int, Tensor]) -> Mapping[int, Tensor]:
        device = self._method.setup.device
        return LazyTensors.of(weights, lambda index: weights[index].to(device, torch.float32))

    def _finish(self, tensors: Tensors) -> None:
        self.is_finished, self._final_buffers = True, buffers_in(tensors)
        self.replica.holds_the_mean = True
        self.restore_final_buffers()
