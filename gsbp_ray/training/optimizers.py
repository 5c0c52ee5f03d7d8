"""From a spec's optimizer section to an optimizer."""

import inspect
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from gsbp_ray.compression.frontends.late_gradients import allow_late_gradients
from gsbp_ray.compression.frontends.private_weights import is_schedule_free
from gsbp_ray.compression.replica.optimizer_chain import OptimizerChain, members_of
from gsbp_ray.compression.replica.sharding import is_sharded
from gsbp_ray.errors import SetupError
from gsbp_ray.spec.recipe import OptimizerSpec
from gsbp_ray.workloads.factories import find_factory, with_truths


def make_optimizer(spec: OptimizerSpec, model: nn.Module) -> Optimizer:
    groups = _groups(spec, model)
    shared: dict[str, Any] = {"lr": spec.lr, "weight_decay": spec.weight_decay, "fused": True}
    if spec.name == "adamw":
        return torch.optim.AdamW(groups, betas=(spec.momentum, spec.beta2), **shared)
    if spec.name == "sgd":
        nesterov = spec.nesterov and spec.momentum > 0
        shared["fused"] = not any(map(is_sharded, model.parameters()))  # it takes no shards
        optimizer = torch.optim.SGD(groups, momentum=spec.momentum, nesterov=nesterov, **shared)
        allow_late_gradients(optimizer)
        return optimizer
    return _from_factory(spec, model, groups)


def _groups(spec: OptimizerSpec, model: nn.Module) -> list[dict[str, Any]]:
    parameters, decay = list(model.parameters()), spec.weight_decay
    if spec.decay_norms_and_biases:
        return [{"params": parameters, "weight_decay": decay}]
    groups: list[dict[str, Any]] = [
        {"params": [p for p in parameters if p.dim() > 1], "weight_decay": decay},
        {"params": [p for p in parameters if p.dim() <= 1], "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]


def _from_factory(spec: OptimizerSpec, model: nn.Module, groups: list[dict[str, Any]]) -> Optimizer:
    factory = find_factory("optimizer.name", spec.name)
    takes_model = next(iter(inspect.signature(factory).parameters), None) == "model"
    try:
        made = factory(
            model if takes_model else groups, lr=spec.lr, **with_truths(factory, spec.options)
        )
    except (TypeError, ValueError) as error:
        raise SetupError(f"optimizer.options: {spec.name} cannot be made so: {error}") from error
    members = list(made) if isinstance(made, list | tuple) else [made]
    if not members or not all(isinstance(member, Optimizer) for member in members):
        raise SetupError(
            f"optimizer.name: expected {spec.name} to return an optimizer, or a list of them; "
            f"it returned a {type(made).__name__}"
        )
    optimizer = members[0] if len(members) == 1 else OptimizerChain(members)
    if any(map(is_schedule_free, members_of(optimizer))):
        raise SetupError(f"optimizer.name: {spec.name} is schedule-free, and a job has a schedule")
    return optimizer
