"""Makes the method that the settings name, and says when it cannot reach their ratio."""

import dataclasses
import inspect
import pkgutil
import warnings
from typing import Any

from gsbp_ray.compression.baselines.cast import Dense
from gsbp_ray.compression.checks.status import flag_bytes
from gsbp_ray.compression.method import GradientMethod, Method, Setup
from gsbp_ray.compression.settings import ExchangeSettings
from gsbp_ray.errors import SetupError
from gsbp_ray.spec.methods import (
    METHODS,
    NoOptions,
    facts_of,
    parse_options,
    require_method_name,
)


def make_method(settings: ExchangeSettings, setup: Setup) -> Method:
    """Without an optimizer in `setup`, it is a method on gradients."""
    method_class, facts = _find_class(settings, setup.optimizer is None), facts_of(settings.method)
    if settings.method in METHODS:
        options = parse_options(settings.name, settings.options)
        arguments = {} if isinstance(options, NoOptions) else {"options": options}
    else:
        arguments = settings.options
        try:
            inspect.signature(method_class).bind(setup, **arguments)
        except TypeError as error:
            raise SetupError(f"{settings.name} cannot take these options: {error}") from error
    replicas = setup.replicas
    if replicas == 1:
        # There is no link to spare, so compressing would only cost accuracy.
        return Dense(setup)
    if issubclass(method_class, GradientMethod):
        setup = dataclasses.replace(setup, reserved_bytes=flag_bytes(len(setup.shapes), replicas))
    elif facts.takes_plan:
        arguments |= {"lowest_ratio": settings.lowest_ratio}
    method = method_class(setup, **arguments)

    expects_ratio = settings.ratio is not None or facts.takes_ratio
    if expects_ratio and method.bytes_per_step and settings.method != "dense":
        reached = setup.ratio_at(method.bytes_per_step)
        if isinstance(method, Dense):  # half the bits count as 2x, flags or not
            reached = setup.dense_bytes / method.bytes_per_step
        if reached < setup.ratio:
            warnings.warn(
                f"{settings.name} cannot reach a ratio of {setup.ratio:g} here; "
                f"it reaches {float(f'{reached:.3g}'):,g}",
                stacklevel=4,
            )
    return method


def _find_class(settings: ExchangeSettings, on_gradients: bool) -> Any:
    found: Any = settings.method
    if found in METHODS:
        found = pkgutil.resolve_name(f"gsbp_ray.compression.{METHODS[found].implementation}")
        if on_gradients and not issubclass(found, GradientMethod):
            raise SetupError(
                f"{settings.name} averages weights, which a DDP hook cannot see. In place of this "
                "call, write optimizer = gsbp_ray.CompressedOptimizer(optimizer, model), and keep "
                "the rest. Or give the hook a method on gradients, such as method='topk'."
            )
        return found
    if isinstance(found, str):
        require_method_name(found)
        try:
            found = pkgutil.resolve_name(found)
        except (ImportError, AttributeError) as error:
            raise SetupError(f"cannot import the method {settings.name}: {error}") from error
    if not (isinstance(found, type) and issubclass(found, GradientMethod)):
        raise SetupError(f"{settings.name} is not a subclass of gsbp_ray.GradientMethod")
    return found
