"""What a site tells its hub of the model and the optimizer, and what all sites must have alike."""

import dataclasses
from typing import Any

from torch import nn
from torch.optim import Optimizer

from gsbp_ray.compression.blocks import BLOCK, count_blocks
from gsbp_ray.compression.checks.agreement import describe_model, digest
from gsbp_ray.compression.gsbp.update_rule import UpdateRule
from gsbp_ray.compression.replica.parameters import Parameters, layout_of, row_widths
from gsbp_ray.compression.replica.sharding import whole_of
from gsbp_ray.compression.settings import ExchangeSettings
from gsbp_ray.exchange.hub.protocol.messages import FROZEN, UNTRAINED, RunDescription
from gsbp_ray.spec.methods import parse_options

# These follow the device or torch's version, and do not change what a step computes.
_IMPLEMENTATION = "foreach", "fused", "capturable", "differentiable", "decoupled_weight_decay"


def describe_run(
    model: nn.Module, parameters: Parameters, settings: ExchangeSettings, optimizer: Optimizer
) -> RunDescription:
    """Its rule is left empty, since that depends on the number of sites."""
    names, tensors = [*parameters.whole], [*parameters.whole.values()]
    trained = set(tensors)
    facts = {
        "settings": settings.describe(),
        "models": describe_model(model),
        "trained parameters": names,
        "optimizers": _describe_optimizer(optimizer),
        FROZEN: [],
        UNTRAINED: [],
    }
    for name, tensor in model.named_parameters():
        if tensor not in trained:
            topic = UNTRAINED if tensor.requires_grad else FROZEN
            facts[topic].append(f"{name} with the checksum {digest([whole_of(tensor)])}")
    widths, everything = row_widths(model, tensors), list(model.parameters())
    decisions: Any = settings.known_decisions()
    return RunDescription(
        facts,
        names,
        [layout_of(t) | {"width": width} for t, width in zip(tensors, widths, strict=True)],
        rule={},
        options=dataclasses.asdict(parse_options(settings.name, settings.options)),
        seed=settings.seed,
        decisions=decisions,
        every=settings.every,
        delay=settings.delay,
        aliases=_aliases(model),
        groups=len(optimizer.param_groups),
        most_values=BLOCK
        * count_blocks([*(p.numel() for p in everything)], row_widths(model, everything)),
    )


def choose_rule(sites: int, settings: ExchangeSettings, optimizer: Optimizer) -> UpdateRule:
    options = parse_options(settings.name, settings.options)
    rule = UpdateRule.choose(sites, optimizer, options, settings.lowest_ratio)
    # A short stride counts on many replicas, and sites may leave.
    return rule if rule.outer_momentum else UpdateRule()


def _aliases(model: nn.Module) -> dict[str, str]:
    first_names: dict[int, str] = {}
    state = model.state_dict(keep_vars=True).items()
    named = {name: first_names.setdefault(id(tensor), name) for name, tensor in state}
    return {name: first for name, first in named.items() if name != first}


def _describe_optimizer(optimizer: Optimizer) -> list[str]:
    lines = [type(optimizer).__name__]
    for group in optimizer.param_groups:
        # A resumed schedule has moved the rate, and OneCycleLR the momentum too.
        moved = ("momentum", "betas") if "max_momentum" in group else ()
        values = group | {"lr": group.get("initial_lr", group.get("lr"))}
        lines += [
            f"{key}={value}"
            for key, value in sorted(values.items())
            if isinstance(value, bool | int | float | tuple)
            and key not in (*_IMPLEMENTATION, *moved, "initial_lr")
        ]
    return lines
