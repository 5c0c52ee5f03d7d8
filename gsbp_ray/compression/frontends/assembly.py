"""Puts together what keeps a worker in step: its synchronizer, its method and its exchange."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from gsbp_ray.compression.checks.agreement import describe_model, require_same
from gsbp_ray.compression.method import GradientMethod, Setup, WeightMethod
from gsbp_ray.compression.registry import make_method
from gsbp_ray.compression.replica.parameters import Parameters, is_to_be_exchanged, row_widths
from gsbp_ray.compression.replica.rank_local import is_rank_local
from gsbp_ray.compression.replica.shards import Shards
from gsbp_ray.compression.settings import ExchangeSettings
from gsbp_ray.compression.sync.base import Synchronizer
from gsbp_ray.compression.sync.gradients import GradientSynchronizer
from gsbp_ray.compression.sync.weights import WeightSynchronizer
from gsbp_ray.errors import SetupError
from gsbp_ray.exchange.collective.exchange import CollectiveExchange
from gsbp_ray.exchange.hub.client.access import HubAccess
from gsbp_ray.spec.sites import require_fit_for_sites
from gsbp_ray.transport.base import Transport
from gsbp_ray.transport.channel import Channel
from gsbp_ray.transport.links import Links

if TYPE_CHECKING:
    from gsbp_ray.exchange.hub.client.exchange import HubExchange


def make_synchronizer(
    model: nn.Module,
    named: Sequence[tuple[str, nn.Parameter]],
    settings: ExchangeSettings,
    transport: Transport,
    optimizer: torch.optim.Optimizer | None,
    hub: HubAccess | None = None,
    shards: Shards | None = None,
) -> Synchronizer:
    """All ranks call it. Without an optimizer, as in a DDP hook, it synchronises gradients."""
    # Agree first: a refusal that only one rank reached would leave the others waiting.
    first_contact = Channel(transport, named[0][1].device)
    require_same(first_contact, _describe(model, named, settings, optimizer))
    settings.check()
    parameters = shards.held(named) if shards else Parameters(named)
    if hub:
        require_fit_for_sites(settings.name, settings.workers_per_replica)
    together = transport.world_size if hub else settings.workers_per_replica
    links = Links(transport, parameters.device, together)
    links.setup_bytes = first_contact.bytes_sent
    if hub:
        # Only here, since all else needs no more than torch.
        from gsbp_ray.exchange.hub.client.exchange import HubExchange

        setup = _setup(model, parameters, settings, links, optimizer)
        exchange = HubExchange(model, parameters, settings, links, setup, hub, shards)
        return WeightSynchronizer(model, parameters, settings, links, exchange, shards)
    return _assemble(model, parameters, settings, links, optimizer, shards)


def hub_of(synchronizer: Synchronizer) -> "HubExchange | None":
    exchange: Any = getattr(synchronizer, "exchange", None)
    return None if isinstance(exchange, CollectiveExchange) else exchange


def with_other_parameters(
    earlier: Synchronizer,
    model: nn.Module,
    named: Sequence[tuple[str, nn.Parameter]],
    trained: Collection[int],
) -> Synchronizer:
    """The same run, in which these places of `named` are trained. All ranks call it."""
    links, settings, hub = earlier.links, earlier.settings, hub_of(earlier)
    if (shards := earlier.shards) and hub:
        raise SetupError(
            "a site whose workers hold shards cannot train further parameters during its run: "
            "unfreeze them before it joins"
        )
    if earlier.steps and not hub:
        earlier.finish()
    require_same(links.world, {"trained parameters": [named[place][0] for place in trained]})
    parameters = shards.held(named, trained) if shards else Parameters(named, trained)
    known = set(earlier.parameters.tensors)
    earlier.copy_rank_0([p for _, p in named if not (is_rank_local(p) or (hub and p in known))])
    if hub:
        hub.train(parameters)
        later: Synchronizer = WeightSynchronizer(model, parameters, settings, links, hub)
    else:
        later = _assemble(
            model, parameters, settings, links, earlier.method.setup.optimizer, shards
        )
    later.take_over(earlier)
    return later


def _assemble(
    model: nn.Module,
    parameters: Parameters,
    settings: ExchangeSettings,
    links: Links,
    optimizer: torch.optim.Optimizer | None,
    shards: Shards | None,
) -> Synchronizer:
    method = make_method(settings, _setup(model, parameters, settings, links, optimizer))
    if isinstance(method, WeightMethod):
        exchange = CollectiveExchange(model, parameters, settings, links, method)
        return WeightSynchronizer(model, parameters, settings, links, exchange, shards)
    assert isinstance(method, GradientMethod)
    if shards and not shards.mesh and links.membership.replicas > 1:
        raise SetupError(
            f"share_state is for methods on weights, such as gsbp, and not {settings.name}"
        )
    return GradientSynchronizer(model, parameters, settings, links, method, shards)


def _setup(
    model: nn.Module,
    parameters: Parameters,
    settings: ExchangeSettings,
    links: Links,
    optimizer: torch.optim.Optimizer | None,
) -> Setup:
    given = links.exchange, parameters.shapes, settings.budget_ratio, settings.seed, optimizer
    return Setup(*given, widths=row_widths(model, parameters.tensors))


def _describe(
    model: nn.Module,
    named: Sequence[tuple[str, nn.Parameter]],
    settings: ExchangeSettings,
    optimizer: torch.optim.Optimizer | None,
) -> dict[str, list[str]]:
    optimizers = [type(optimizer).__name__]
    for group in optimizer.param_groups if optimizer else []:
        plain = (bool, int, float, tuple)
        optimizers += [f"{key}={value}" for key, value in group.items() if isinstance(value, plain)]
    return {
        "settings": settings.describe(),
        "models": describe_model(model),
        "trained parameters": [name for name, parameter in named if is_to_be_exchanged(parameter)],
        "optimizers": optimizers,
    }
