"""`register_ddp_hook`: compression in one line, for a script that keeps DDP."""

# DDP compares the hook's annotations with real types: no `from __future__ import annotations`.

import dataclasses
import inspect
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from gsbp_ray.compression.frontends.assembly import make_synchronizer
from gsbp_ray.compression.frontends.ddp_buckets import Buckets, CompressedBuckets, OverlappedBuckets
from gsbp_ray.compression.frontends.kept_ddp import keep_averaging
from gsbp_ray.compression.frontends.script_checks import (
    note_exchange,
    stop_watching,
    watch_for_resumed_optimizer,
)
from gsbp_ray.compression.method import GradientMethod
from gsbp_ray.compression.settings import ExchangeSettings
from gsbp_ray.compression.state import portable_state
from gsbp_ray.compression.stats import Stats
from gsbp_ray.compression.sync.gradients import GradientSynchronizer
from gsbp_ray.errors import SetupError
from gsbp_ray.exchange.hub.client.access import HubAccess
from gsbp_ray.script import reporting
from gsbp_ray.spec.decisions import AUTO
from gsbp_ray.spec.methods import facts_of
from gsbp_ray.transport.base import DEFAULT_TIMEOUT_S, Transport
from gsbp_ray.transport.channel import ring_bytes
from gsbp_ray.transport.torch_transport import TorchTransport

# The share of the budget that DDP's buffer broadcast may take without a warning.
_BUFFER_TOLERANCE = 0.01
DDP_ARGUMENTS = inspect.signature(DistributedDataParallel).parameters
# DDP's argument for that broadcast, which newer versions of torch have renamed.
DDP_SYNCS_BUFFERS = next(
    name for name in ("forward_sync_buffers", "broadcast_buffers") if name in DDP_ARGUMENTS
)


def register_ddp_hook(
    ddp_model: nn.Module,
    method: str | type[GradientMethod] | None = None,
    ratio: float | None = None,
    *,
    group: dist.ProcessGroup | Transport | None = None,
    scaler: torch.amp.GradScaler | None = None,
    seed: int | None = None,
    workers_per_replica: int | None = None,
    timeout_s: float = DEFAULT_TIMEOUT_S,
    **options: Any,
) -> "HookHandle":
    """Compress the gradients that a DDP model exchanges. All ranks call it before any backward.

    It runs the methods on gradients. `gsbp` works on weights, so it needs `CompressedOptimizer`.

    Args:
        ddp_model: The model, wrapped in `DistributedDataParallel`.
        method: The name of a built-in method on gradients, a subclass of `GradientMethod`, or
            `module:Class`. In a job, the spec gives the defaults of this and the next settings.
        ratio: How many times fewer bytes to send than dense training; 100 by default.
        group: The process group; by default, DDP's.
        scaler: This model's `GradScaler`, if it has one. What waits to be sent then outlives a
            change of the loss scale exactly.
        seed: Of the method's random draws; 0 by default. Your own generators are never touched.
        workers_per_replica: So many consecutive ranks average densely and act as one replica.
            By default those of a node do, where there are several nodes.
        timeout_s: How long a rank waits for its peers.
        **options: The method's own, which docs/methods.md lists.

    Returns:
        A handle for the hook's totals and its state.
    """
    ddp = getattr(ddp_model, "_orig_mod", ddp_model)  # torch.compile wraps the model
    if not isinstance(ddp, DistributedDataParallel):
        raise SetupError(
            f"register_ddp_hook needs a DistributedDataParallel model, not {type(ddp).__name__}. "
            "Without DDP, use gsbp_ray.CompressedOptimizer."
        )
    if not isinstance(group, Transport):
        if HubAccess.of(None):
            raise SetupError(
                "GSBP_JOIN is set, but a hook cannot join a hub: use CompressedOptimizer"
            )
        group = TorchTransport(ddp.process_group if group is None else group, timeout_s)
    settings = ExchangeSettings.of_script(
        options, method=method, ratio=ratio, seed=seed, workers_per_replica=workers_per_replica
    )
    if settings.ratio == AUTO or settings.delay or settings.every not in (1, None):
        raise SetupError(
            "a DDP hook exchanges at once in every step, at a fixed ratio: "
            "use gsbp_ray.CompressedOptimizer instead of DDP"
        )
    if facts_of(settings.method).overlaps_backward and settings.workers_per_replica is None:
        # One ring over all workers crosses a node's link only once.
        settings = dataclasses.replace(settings, workers_per_replica=1)
    ignored = ddp.parameters_to_ignore
    named = [(name, p) for name, p in ddp.module.named_parameters() if name not in ignored]
    synchronizer = make_synchronizer(ddp.module, named, settings, group, optimizer=None)
    assert isinstance(synchronizer, GradientSynchronizer)
    _refuse_sparse(ddp.module)
    buckets = (
        OverlappedBuckets(synchronizer)
        if synchronizer.overlaps_backward
        else CompressedBuckets(synchronizer, scaler, ddp.find_unused_parameters)
    )
    handle = HookHandle(synchronizer, buckets, _ddp_bytes_per_step(ddp, synchronizer))
    keep_averaging(ddp)
    note_exchange(synchronizer)
    ddp.register_comm_hook(handle, HookHandle._add)
    watch_for_resumed_optimizer(synchronizer)
    reporting.add_exchange(handle, settings, synchronizer.describe("a hook of DDP"))
    return handle


class HookHandle:
    """A script's view of a hook. `register_ddp_hook` makes it."""

    def __init__(
        self, synchronizer: GradientSynchronizer, buckets: Buckets, ddp_bytes_per_step: float
    ) -> None:
        self._synchronizer, self._buckets = synchronizer, buckets
        self._ddp_bytes_per_step = ddp_bytes_per_step

    def __del__(self, drop: Callable[[Any], None] = reporting.drop_exchange) -> None:
        drop(self)  # as an argument, since Python may have cleared this module already

    def stats(self) -> Stats:
        """The totals so far. `bytes_sent` includes what DDP itself sends in each step."""
        stats = self._synchronizer.stats()
        ddp_bytes = int(stats.steps * self._ddp_bytes_per_step)
        return dataclasses.replace(stats, bytes_sent=stats.bytes_sent + ddp_bytes)

    def residual_norm(self) -> float:
        """The L2 norm of the gradient that this replica has not sent yet."""
        return self._synchronizer.residual_norm()

    @contextmanager
    def global_weights(self) -> Iterator[None]:
        """Inside, buffers are the same on all ranks, as weights always are. All ranks enter."""
        with reporting.outside_steps(), self._synchronizer.global_weights():
            yield

    def state_dict(self) -> dict[str, Any]:
        """This rank's state: each rank saves and loads its own."""
        return self._synchronizer.state_dict() | {"layout": self._buckets.layout}

    def portable_state_dict(self, everywhere: bool = False) -> dict[str, Any]:
        """The states of all ranks, for rank 0 alone to save. All ranks call it.

        Args:
            everywhere: Give it to every rank. Otherwise all but rank 0 get an empty one.
        """
        return self._synchronizer.gather_states(self.state_dict, everywhere)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Restore this rank's state.

        Args:
            state_dict: What `state_dict()` returned on this rank, or `portable_state_dict()` on
                rank 0, in this release or an earlier.
        """
        synchronizer, states = self._synchronizer, portable_state.ranks_of(state_dict)
        if own := synchronizer.own_among(states, None):
            synchronizer.load_state_dict(synchronizer.read_state(own))
            self._buckets.load_layout(own["layout"])
        else:
            mean = synchronizer.mean_of_others(states, None)
            synchronizer.continue_run(mean, [], mean["steps"])
            stop_watching(synchronizer)

    def _add(self, bucket: dist.GradBucket) -> Future[Tensor]:
        future = self._buckets.add(bucket)
        if bucket.is_last():
            reporting.note_step(self, self._synchronizer.steps)
        return future


def _ddp_bytes_per_step(ddp: DistributedDataParallel, synchronizer: GradientSynchronizer) -> float:
    """What DDP sends besides gradients, and a warning where that matters."""
    setup = synchronizer.method.setup
    replicas = setup.replicas
    buffers = sum(b.nbytes for b in ddp.modules_buffers) if getattr(ddp, DDP_SYNCS_BUFFERS) else 0
    broadcast = buffers * (replicas - 1) / replicas
    budget = setup.dense_bytes / setup.ratio
    if not synchronizer.overlaps_backward and broadcast > _BUFFER_TOLERANCE * budget:
        warnings.warn(
            f"DDP broadcasts {buffers:,} bytes of buffers before every forward pass, which "
            f"adds {broadcast / budget:.0%} to the budget and lowers the ratio. Pass "
            f"{DDP_SYNCS_BUFFERS}=False to DDP, and evaluate inside handle.global_weights().",
            stacklevel=3,
        )
    used_map = 4 * len(setup.shapes) if ddp.find_unused_parameters else 0
    return broadcast + ring_bytes(used_map, replicas)


def _refuse_sparse(model: nn.Module) -> None:
    for name, module in model.named_modules():
        is_embedding = isinstance(module, nn.Embedding | nn.EmbeddingBag)
        if is_embedding and module.sparse and module.weight.requires_grad:
            raise SetupError(
                f"{name or 'the model'} has sparse gradients, which DDP keeps out of its buckets: "
                "pass sparse=False, or use gsbp_ray.CompressedOptimizer"
            )
