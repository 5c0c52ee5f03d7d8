"""Data-parallel training that sends 100 times fewer bytes.

The names in `__all__` are the public Python interface. They load on first use, so that the
service and the command line start without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gsbp_ray.compression.frontends.ddp_hook import HookHandle, register_ddp_hook
    from gsbp_ray.compression.frontends.optimizer import CompressedOptimizer
    from gsbp_ray.compression.method import GradientMethod, Setup
    from gsbp_ray.compression.stats import Stats
    from gsbp_ray.errors import ExchangeError, NonFiniteError, RankMismatchError, SetupError
    from gsbp_ray.exchange.hub.client.loaders import site_loader
    from gsbp_ray.script.reporting import log

__version__ = "0.3.0"

__all__ = [
    "CompressedOptimizer",
    "ExchangeError",
    "GradientMethod",
    "HookHandle",
    "NonFiniteError",
    "RankMismatchError",
    "Setup",
    "SetupError",
    "Stats",
    "log",
    "register_ddp_hook",
    "site_loader",
]

_MODULES = {
    "CompressedOptimizer": "compression.frontends.optimizer",
    "ExchangeError": "errors",
    "GradientMethod": "compression.method",
    "HookHandle": "compression.frontends.ddp_hook",
    "NonFiniteError": "errors",
    "RankMismatchError": "errors",
    "Setup": "compression.method",
    "SetupError": "errors",
    "Stats": "compression.stats",
    "log": "script.reporting",
    "register_ddp_hook": "compression.frontends.ddp_hook",
    "site_loader": "exchange.hub.client.loaders",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
