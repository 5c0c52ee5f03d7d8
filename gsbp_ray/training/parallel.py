"""Joins a worker's model and optimizer to the others', as the job's method asks."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gsbp_ray.compression.frontends.ddp_hook import (
    DDP_ARGUMENTS,
    DDP_SYNCS_BUFFERS,
    HookHandle,
    register_ddp_hook,
)
from gsbp_ray.compression.frontends.framework import FrameworkOptimizer
from gsbp_ray.compression.gsbp.method import Gsbp
from gsbp_ray.compression.method import WeightMethod
from gsbp_ray.compression.replica.buffers import saved_buffers
from gsbp_ray.compression.replica.equalizing import broadcast_tensors
from gsbp_ray.compression.replica.sharding import as_plain, reshard
from gsbp_ray.compression.state.portable_state import map_leaves
from gsbp_ray.compression.stats import Stats
from gsbp_ray.exchange.hub.client.access import HubAccess
from gsbp_ray.script import reporting
from gsbp_ray.spec.decisions import Decision, RoundPlan
from gsbp_ray.spec.job import JobSpec
from gsbp_ray.spec.methods import facts_of
from gsbp_ray.spec.workload import is_own_model
from gsbp_ray.training.frozen_weights import FrozenWeights
from gsbp_ray.training.optimizers import make_optimizer
from gsbp_ray.training.sampling import SamplingWatch
from gsbp_ray.training.weight_average import WeightAverage
from gsbp_ray.transport.channel import Channel


@dataclass
class Parallel:
    """A worker's model and optimizer, and the exchange that keeps them in step."""

    model: nn.Module
    module: nn.Module  # with any DDP around it
    optimizer: torch.optim.Optimizer
    exchange: FrameworkOptimizer | HookHandle
    # Each parameter group's rate over the spec's, which a user's own factory may have varied.
    rate_shares: list[float]
    average: WeightAverage | None

    compiles: bool

    def __post_init__(self) -> None:
        self.frozen = FrozenWeights(self.model)
        self.forward: Any = torch.compile(self.module) if self.compiles else self.module

    @property
    def shard(self) -> int | None:
        """Which of its replica's this worker holds."""
        return self.exchange.shard if isinstance(self.exchange, FrameworkOptimizer) else None

    def stats(self) -> Stats:
        """This replica's. All workers call it."""
        ours = self.exchange
        return ours.replica_stats() if isinstance(ours, FrameworkOptimizer) else ours.stats()

    @property
    def replicas(self) -> int:
        """That these workers form. A site is one."""
        is_site = isinstance(self.exchange, FrameworkOptimizer) and self.exchange.hub
        return 1 if is_site else self.exchange.stats().replicas

    def set_rate(self, rate: float) -> None:
        for group, share in zip(self.optimizer.param_groups, self.rate_shares, strict=True):
            group["lr"] = share * rate

    def update_average(self, step: int) -> None:
        if self.average:
            self.average.update(step)

    @contextmanager
    def result_weights(self, world: Channel, is_final: bool) -> Iterator[None]:
        """Inside, the model is the one to score and to export. All workers enter."""
        averaged = self.average.in_the_model(world) if self.average else nullcontext()
        exchange = self.exchange
        # An average takes the weights' place, so those need not be exact.
        exact = (is_final and not self.average,) if isinstance(exchange, FrameworkOptimizer) else ()
        with exchange.global_weights(*exact), averaged:
            yield

    def accumulating(self) -> AbstractContextManager[None]:
        """Around a forward and a backward pass that are not the step's last."""
        module = self.module
        return module.no_sync() if isinstance(module, DistributedDataParallel) else nullcontext()

    def last_backward(self) -> AbstractContextManager[None]:
        """Around the step's last backward pass."""
        ours = self.optimizer
        return ours.overlap_backward() if isinstance(ours, FrameworkOptimizer) else nullcontext()

    def state_dict(self) -> dict[str, Any]:
        """This worker's own."""
        reshard(self.model)
        state = self.frozen.model_state() | {"optimizer": self.optimizer.state_dict()}
        state = map_leaves(state, as_plain)
        if isinstance(self.exchange, HookHandle):
            state["hook"] = self.exchange.state_dict()
        return state | ({"average": self.average.tensors} if self.average else {})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.frozen.load_model(state)
        self.optimizer.load_state_dict(state["optimizer"])
        if isinstance(self.exchange, HookHandle):
            self.exchange.load_state_dict(state["hook"])
        if self.average:
            self.average.load(state["average"])

    def continue_run(self, mean: dict[str, Any], steps: int) -> None:
        """Begin a new exchange from the mean state of another set of workers."""
        self.frozen.load_model(mean)
        if isinstance(self.optimizer, FrameworkOptimizer):
            self.optimizer.continue_run(mean["optimizer"], steps)
        else:
            self.optimizer.load_state_dict(mean["optimizer"])
        if self.average:
            self.average.load(mean["average"])

    def decisions(self) -> list[Decision]:
        return self.exchange.decisions() if isinstance(self.exchange, FrameworkOptimizer) else []

    def own_plan(self) -> RoundPlan | None:
        """Of a method such as DiLoCo, whose period follows from its ratio and its options."""
        method = getattr(self.exchange, "method_in_use", None)
        return method.own_plan if isinstance(method, WeightMethod) else None

    def watch_sampling(self) -> SamplingWatch | None:
        ours = self.exchange
        if isinstance(ours, HookHandle) or ours.hub or not isinstance(ours.method_in_use, Gsbp):
            return None
        return SamplingWatch(ours.method_in_use, ours.trained_names)


def parallelize(
    spec: JobSpec, model: nn.Module, channel: Channel, hub: HubAccess | None = None
) -> Parallel:
    reporting.turn_off()
    reshard(model)
    optimizer, compression = make_optimizer(spec.optimizer, model), spec.compression
    settings: dict[str, Any] = {
        "method": compression.method,
        "ratio": compression.ratio,
        "group": channel.transport,
        "seed": spec.training.seed,
        "workers_per_replica": None if spec.cluster.shard else compression.workers_per_replica,
    }
    shares = [group["lr"] / spec.optimizer.lr for group in optimizer.param_groups]

    def average() -> WeightAverage | None:
        """Once the workers have the same weights."""
        return WeightAverage(model, decay) if (decay := spec.training.ema_decay) else None

    facts = facts_of(compression.method)
    if facts.takes_plan:
        settings |= compression.model_dump(include={"every", "delay", "decisions"})
    if spec.cluster.shard or not facts.overlaps_backward:
        options: dict[str, Any] = compression.options
        # The other methods have no state to share, and a comparison runs them on the same spec.
        settings["share_state"] = compression.share_state and facts.takes_plan
        compressed = FrameworkOptimizer(optimizer, model, **settings, **options, join=hub or "")
        return Parallel(
            model, model, compressed, compressed, shares, average(), spec.training.compile
        )
    # As with the other methods, buffers are shared only for evaluation.
    no_broadcasts: dict[str, Any] = {DDP_SYNCS_BUFFERS: False}
    if "init_sync" in DDP_ARGUMENTS:  # from torch 2.7
        no_broadcasts["init_sync"] = False  # it would send the weights that are the same already
    ddp = DistributedDataParallel(
        model,
        gradient_as_bucket_view=True,
        find_unused_parameters=is_own_model(spec.model.name) or _has_experts(model),
        **no_broadcasts,
    )
    hook = register_ddp_hook(ddp, **settings)
    tensors = [*model.parameters(), *saved_buffers(model).values()]
    broadcast_tensors(channel, tensors)
    return Parallel(model, ddp, optimizer, hook, shares, average(), spec.training.compile)


def _has_experts(model: nn.Module) -> bool:
    """Those that no token was routed to get no gradient."""
    return any("expert" in name for name, _ in model.named_modules())
