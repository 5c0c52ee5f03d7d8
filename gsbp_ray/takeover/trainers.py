"""Gives the Trainer and Lightning their adapters. Accelerate's DDP needs none."""

import os
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from gsbp_ray.compression.frontends.framework import has_peers, joins_hub, options_of_takeover
from gsbp_ray.script import reporting
from gsbp_ray.script.job import ScriptJob


def with_compression(kind: type) -> type:
    """The class of which to make the instance that the script has asked for."""
    has_ranks = has_peers({}) or int(os.environ.get("WORLD_SIZE", 1)) > 1
    return _mixed(kind) if has_ranks and ScriptJob.current().compresses else kind


@cache
def _mixed(kind: type) -> type:
    from gsbp_ray.transformers import CompressionMixin

    if issubclass(kind, CompressionMixin):
        return kind
    own = {"__module__": kind.__module__, "_compression_options": (options_of_takeover(), False)}
    return type(kind.__name__, (CompressionMixin, kind), own)


def make_lightning_trainer(
    plain: Callable[..., None], trainer: Any, /, *arguments: Any, **keywords: Any
) -> None:
    from gsbp_ray import lightning

    if joins_hub({}) and keywords.get("strategy", "auto") == "auto":
        keywords["strategy"] = "ddp"  # also on one device, so that it gets the adapter
    plain(*arguments, **keywords)
    if ScriptJob.current().compresses and type(trainer.strategy) is lightning.DDPStrategy:
        lightning.CompressedStrategy.take_over(trainer.strategy, options_of_takeover())
    else:
        connector = trainer._logger_connector
        connector.log_metrics = partial(lightning.log_and_pass_on, connector)


def log_of_transformers(
    plain: Callable[..., None], trainer: Any, /, logs: Any, *arguments: Any, **keywords: Any
) -> None:
    if not hasattr(trainer, "_compression_options"):
        state = trainer.state
        reporting.pass_on(logs | {"epoch": state.epoch}, state.global_step, state.max_steps)
    plain(logs, *arguments, **keywords)


def log_of_accelerate(
    plain: Callable[..., None],
    accelerator: Any,
    /,
    values: Any,
    step: Any = None,
    *more: Any,
    **given: Any,
) -> None:
    if not hasattr(accelerator, "_compressed"):
        reporting.pass_on(values, step)
    plain(values, step, *more, **given)
