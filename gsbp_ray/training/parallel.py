"""Joins a worker's model and optimizer to the others', as the job's method asks."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gsbp_ray.collective.transport import Transport
from gsbp_ray.compression.ddp_hook import DDP_SYNCS_BUFFERS, HookHandle, register_ddp_hook
from gsbp_ray.compression.methods.gsbp import Gsbp
from gsbp_ray.compression.optimizer import CompressedOptimizer
from gsbp_ray.spec.decisions import Decision
from gsbp_ray.spec.fields import names_own_code
from gsbp_ray.spec.job import JobSpec, OptimizerSpec
from gsbp_ray.spec.methods import facts_of
from gsbp_ray.training.sampling import SamplingWatch


@dataclass(frozen=True)
class Parallel:
    model: nn.Module
    module: nn.Module  # what a training step calls
    optimizer: torch.optim.Optimizer
    exchange: CompressedOptimizer | HookHandle

    def accumulating(self) -> AbstractContextManager[None]:
        """Around a forward and a backward pass that are not the step's last."""
        module = self.module
        return module.no_sync() if isinstance(module, DistributedDataParallel) else nullcontext()

    def state_dict(self) -> dict[str, Any]:
        """This worker's own, with its local weights."""
        state = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
        if isinstance(self.exchange, HookHandle):
            state["hook"] = self.exchange.state_dict()
        return state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        if isinstance(self.exchange, HookHandle):
            self.exchange.load_state_dict(state["hook"])

    def continue_run(self, mean: dict[str, Any], steps: int) -> None:
        """Begin a new exchange from the mean state of another set of workers."""
        self.model.load_state_dict(mean["model"])
        if isinstance(self.optimizer, CompressedOptimizer):
            self.optimizer._continue_run(mean["optimizer"], steps)
        else:
            self.optimizer.load_state_dict(mean["optimizer"])

    def decisions(self) -> list[Decision]:
        return self.exchange.decisions() if isinstance(self.exchange, CompressedOptimizer) else []

    def watch_sampling(self) -> SamplingWatch | None:
        synchronizer = self.exchange._synchronizer
        if not isinstance(synchronizer.method, Gsbp):
            return None
        return SamplingWatch(synchronizer.method.exchange, synchronizer.parameters.names)


def make_optimizer(spec: OptimizerSpec, model: nn.Module) -> torch.optim.Optimizer:
    shared: dict[str, Any] = {"lr": spec.lr, "weight_decay": spec.weight_decay, "fused": True}
    if spec.name == "adamw":
        return torch.optim.AdamW(model.parameters(), betas=(spec.momentum, 0.999), **shared)
    nesterov = spec.nesterov and spec.momentum > 0
    return torch.optim.SGD(model.parameters(), momentum=spec.momentum, nesterov=nesterov, **shared)


def parallelize(spec: JobSpec, model: nn.Module, transport: Transport) -> Parallel:
    optimizer, compression = make_optimizer(spec.optimizer, model), spec.compression
    settings: dict[str, Any] = {
        "method": compression.method,
        "ratio": compression.ratio,
        "group": transport,
        "seed": spec.training.seed,
        "workers_per_replica": compression.workers_per_replica,
    }
    facts = facts_of(compression.method)
    if facts.takes_delay:
        settings |= compression.model_dump(include={"delay", "decisions"})
    if not facts.overlaps_backward:
        options: dict[str, Any] = compression.options
        compressed = CompressedOptimizer(optimizer, model, **settings, **options)
        return Parallel(model, model, compressed, compressed)
    # As with the other methods, buffers are shared only for evaluation.
    local_buffers: dict[str, Any] = {DDP_SYNCS_BUFFERS: False}
    ddp = DistributedDataParallel(
        model,
        process_group=transport.process_group,
        gradient_as_bucket_view=True,
        find_unused_parameters=names_own_code(spec.model.name),
        **local_buffers,
    )
    return Parallel(model, ddp, optimizer, register_ddp_hook(ddp, **settings))
