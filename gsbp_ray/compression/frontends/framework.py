"""What the adapters for other trainers share: their options, and their optimizers as one."""

import dataclasses
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from gsbp_ray.compression.checks.agreement import digest
from gsbp_ray.compression.frontends import rank_files
from gsbp_ray.compression.frontends.optimizer import CompressedOptimizer
from gsbp_ray.compression.gsbp.update_rule import overridden
from gsbp_ray.compression.method import Method
from gsbp_ray.compression.replica.parameters import Parameters
from gsbp_ray.compression.replica.rank_local import is_rank_local
from gsbp_ray.compression.replica.sharding import local_part, reshard
from gsbp_ray.compression.state import portable_state
from gsbp_ray.compression.state.portable_state import State
from gsbp_ray.compression.state.resizing import mean_of_portable, with_unsent
from gsbp_ray.compression.state.upgrades import upgrade
from gsbp_ray.compression.stats import Stats
from gsbp_ray.errors import SetupError
from gsbp_ray.exchange.hub.client.access import HubAccess
from gsbp_ray.script import reporting
from gsbp_ray.script.job import ScriptJob
from gsbp_ray.spec.decisions import RoundPlan
from gsbp_ray.transport.base import DEFAULT_TIMEOUT_S
from gsbp_ray.transport.lone_transport import LoneTransport
from gsbp_ray.transport.torch_transport import TorchTransport

if TYPE_CHECKING:
    from gsbp_ray.exchange.hub.client.exchange import HubExchange

# The arguments of `CompressedOptimizer` that adapters take beside their framework's own.
OPTIONS = (
    "method",
    "ratio",
    "every",
    "delay",
    "decisions",
    "seed",
    "workers_per_replica",
    "share_state",
    "timeout_s",
    "join",
)
_AS_UNDER_DDP = "saves as under DDP"


class _FrameworkTransport(TorchTransport):
    @property
    def node(self) -> str:
        """Lightning and Ray Train number their nodes under another name than torchrun."""
        return f"{super().node}/{os.environ.get('NODE_RANK', '')}"


class FrameworkOptimizer(CompressedOptimizer):
    """A `CompressedOptimizer` with what the trainers' adapters and a job's loop need besides."""

    _follows_evaluation_mode = False  # they validate inside `global_weights`
    saves_as_under_ddp = False  # its state is then the inner optimizer's, for DDP to load too
    last_step: int | None = None  # of the training, once that has been taken
    saved_weights = ""  # the digest of those in the last checkpoint
    has_loaded_ranks = False  # from a checkpoint that holds all their states

    def follow_evaluation_mode(self) -> None:
        """For a script that validates by itself."""
        self._synchronizer.follow_evaluation_mode()

    def around_own_step(self) -> AbstractContextManager[None]:
        """For a call of the inner optimizer's `step` with arguments of its own."""
        return self._around_own_step()

    def count_other_bytes(self, count: int) -> None:
        """That this replica has sent before it had an exchange."""
        self._synchronizer.links.setup_bytes += count

    @contextmanager
    def validating(self, exact: bool) -> Iterator[None]:
        """As `global_weights`, but weights that a callback leaves in the model stay there."""
        with reporting.outside_steps(), self._synchronizer.global_weights(exact, keeps_edits=True):
            yield

    def state_dict(self) -> dict[str, Any]:
        return self.plain_state() if self.saves_as_under_ddp else super().state_dict()

    def weights_digest(self) -> str:
        """With the frozen ones, since a resumed run may not have unfrozen them yet."""
        tensors = (each for group in self.param_groups for each in group["params"])
        return digest(local_part(each).detach() for each in tensors if not is_rank_local(each))

    def save_rank_state(self, stem: Path, checkpoint: Path) -> None:
        """Only where all ranks see the `checkpoint`: elsewhere nothing would ever delete it."""
        synchronizer = self._synchronizer
        if self.saves_as_under_ddp:
            return
        synchronizer.gather_from_all(None)  # rank 0 has written it
        if all(synchronizer.gather_from_all(checkpoint.exists())):
            is_alike = not (synchronizer.shards or self._rank_local)
            rank_files.write(synchronizer, self.state_dict, is_alike, self.saved_weights, stem)

    def load_rank_state(self, stem: Path) -> None:
        """Once the checkpoint itself is loaded."""
        if not (self.saves_as_under_ddp or self.has_loaded_ranks):
            reshard(self._model)
            if state := rank_files.read(self._synchronizer, self.weights_digest(), stem):
                self.load_state_dict(state)

    @property
    def shard(self) -> int | None:
        """Which of its replica's this worker holds."""
        return shards.workers.rank if (shards := self._synchronizer.shards) else None

    def replica_stats(self) -> Stats:
        """With the bytes of all its shards. All of its workers call it."""
        stats, shards = self.stats(), self._synchronizer.shards
        if not (shards and shards.counterparts):
            return stats
        names = "bytes_sent", "dense_bytes", "other_bytes"
        own = torch.tensor([getattr(stats, name) for name in names], device=shards.workers.device)
        totals = shards.workers.all_reduce(own).tolist()
        return dataclasses.replace(stats, **dict(zip(names, totals, strict=True)))

    @property
    def wrapped(self) -> Optimizer:
        return self._inner

    @property
    def trained_model(self) -> nn.Module:
        return self._model

    @property
    def method_in_use(self) -> Method:
        return self._synchronizer.method

    @property
    def hub(self) -> "HubExchange | None":
        return self._hub

    @property
    def trained_names(self) -> list[str]:
        return self._synchronizer.parameters.names

    def skip_to(self, step: int) -> None:
        """Count on from this step, which a hub's run has reached without this site."""
        self._synchronizer.skip_to(step)

    def continue_run(self, mean: dict[str, Any], steps: int) -> None:
        self._continue_run(mean, steps)

    def follow_rank_0(self, has_loaded: bool) -> None:
        """Where rank 0 `has_loaded` weights that the others may lack. All ranks call it."""
        if self._synchronizer.links.world.gather_json(has_loaded)[0]:
            self._copy_rank_0()

    def plain_state(self) -> dict[str, Any]:
        """The inner optimizer's, which needs no peer. A signal may come in the middle of a step."""
        groups = self.param_groups
        with overridden(groups, self._settings_outside_step or [{}] * len(groups)):
            return self._inner.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also continues from a checkpoint that the framework wrote without compression."""
        self.has_loaded_ranks = "gsbp" in state_dict or portable_state.is_portable(state_dict)
        if self.has_loaded_ranks:
            super().load_state_dict(state_dict)
        else:
            self._inner.load_state_dict(state_dict)


def take_options(keywords: dict[str, Any]) -> dict[str, Any]:
    """Removes ours from a framework's keywords. The method's own come as `options`."""
    return {name: keywords.pop(name) for name in OPTIONS if name in keywords} | dict(
        keywords.pop("options", None) or {}
    )


def options_of_takeover() -> dict[str, Any]:
    """For what `gsbp run` compresses, whose checkpoints stay the script's own."""
    return {_AS_UNDER_DDP: True, "timeout_s": ScriptJob.current().timeout_s}


def compress(
    optimizer: Optimizer | Sequence[Optimizer],
    model: nn.Module,
    options: Mapping[str, Any],
    group: dist.ProcessGroup | None = None,
) -> FrameworkOptimizer:
    timeout_s = options.get("timeout_s", DEFAULT_TIMEOUT_S)
    is_lone_site = joins_hub(options) and not has_other_ranks()
    transport = LoneTransport() if is_lone_site else _FrameworkTransport(group, timeout_s)
    given = {name: value for name, value in options.items() if name != _AS_UNDER_DDP}
    compressed = FrameworkOptimizer(optimizer, model, group=transport, **given)
    compressed.saves_as_under_ddp = _AS_UNDER_DDP in options
    return compressed


def nodes_to_replicate(options: Mapping[str, Any]) -> int:
    """Among how many FSDP must not shard, since the exchange is between them. A site is one."""
    ranks = dist.get_world_size() if dist.is_initialized() else int(os.getenv("WORLD_SIZE", 1))
    in_a_node = int(os.environ.get("LOCAL_WORLD_SIZE", ranks))
    if joins_hub(options):
        return 1
    if ranks % in_a_node:
        raise SetupError("a sharded model can be compressed only between nodes of equal size")
    return ranks // in_a_node


def has_other_ranks() -> bool:
    return dist.is_initialized() and dist.get_world_size() > 1


def hub_access(options: Mapping[str, Any]) -> HubAccess | None:
    return HubAccess.of(options.get("join"), options.get("timeout_s", 0))


def joins_hub(options: Mapping[str, Any]) -> bool:
    return hub_access(options) is not None


def advance_schedule(scheduler: Any, steps: int) -> None:
    """Past steps that a hub's run has taken without this site."""
    if not isinstance(scheduler, ReduceLROnPlateau):
        with warnings.catch_warnings(action="ignore"):  # that its optimizer has not stepped
            for _ in range(min(steps, getattr(scheduler, "total_steps", steps))):
                scheduler.step()


def has_peers(options: Mapping[str, Any]) -> bool:
    return has_other_ranks() or joins_hub(options)


def accept_portable_states(optimizer: Optimizer) -> None:
    """Lets a single process, whose optimizer stays plain, continue the run of several."""
    optimizer.register_load_state_dict_pre_hook(_mean_of_ranks)


def _mean_of_ranks(optimizer: Optimizer, state: State) -> State | None:
    if not portable_state.is_portable(state):
        return None
    mean = mean_of_portable(portable_state.ranks_of(state), itemgetter("gsbp"))
    own = upgrade(mean.pop("gsbp"))
    if own["weights"]:  # only methods on weights have any that the checkpoint's model lacks
        tensors = dict.fromkeys(p for group in optimizer.param_groups for p in group["params"])
        views = Parameters([("a parameter", tensor) for tensor in tensors]).views
        for view, values in zip(views, with_unsent(own), strict=True):
            view.copy_(values)
    return mean


@contextmanager
def _enter_all(contexts: Iterable[AbstractContextManager[None]]) -> Iterator[None]:
    with ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        yield


class Optimizers:
    """A trainer's compressed optimizers. A single process has none, and nothing to exchange."""

    def __init__(self, candidates: Sequence[object] = ()) -> None:
        self.all = [each for each in candidates if isinstance(each, FrameworkOptimizer)]

    def global_weights(self, exact: bool = False) -> AbstractContextManager[None]:
        return _enter_all(
            optimizer.global_weights(exact or self._is_at_end) for optimizer in self.all
        )

    def validating(self) -> AbstractContextManager[None]:
        return _enter_all(optimizer.validating(self._is_at_end) for optimizer in self.all)

    def shared_weights(self) -> AbstractContextManager[None]:
        return _enter_all(optimizer.shared_weights() for optimizer in self.all)

    def overlap_backward(self) -> AbstractContextManager[None]:
        return _enter_all(optimizer.overlap_backward() for optimizer in self.all)

    @contextmanager
    def saving(self) -> Iterator[None]:
        """Inside, the framework's own code finds what it would under DDP."""
        with self.global_weights(), self.saving_alone():
            for optimizer in self.all:
                optimizer.saved_weights = optimizer.weights_digest()
            yield

    @contextmanager
    def saving_alone(self) -> Iterator[None]:
        """In an emergency, no peer may answer. The weights are then this rank's estimate."""
        with ExitStack() as stack:
            for optimizer in self.all:
                vars(optimizer)["state_dict"] = optimizer.plain_state
                stack.callback(vars(optimizer).pop, "state_dict")
            yield

    def save_rank_states(self, folder: str | os.PathLike, checkpoint: str | os.PathLike) -> None:
        """After `saving`. All ranks call this and the next."""
        for number, optimizer in enumerate(self.all):
            optimizer.save_rank_state(Path(folder, f"gsbp-{number}"), Path(checkpoint))

    def load_rank_states(self, folder: str | os.PathLike) -> None:
        for number, optimizer in enumerate(self.all):
            optimizer.load_rank_state(Path(folder, f"gsbp-{number}"))

    def steps_in_flight(self) -> int:
        """For how many steps the present plan lets a replica run ahead of the link."""
        plans = (RoundPlan.of(each[-1]) for o in self.all if (each := o.decisions()) and not o.hub)
        return max((plan.every - 1 + plan.delay for plan in plans), default=0)

    def follow_rank_0(self, has_loaded: bool) -> None:
        for optimizer in self.all:
            optimizer.follow_rank_0(has_loaded)

    def finish(self) -> None:
        for optimizer in self.all:
            optimizer.finish()

    @property
    def finished(self) -> bool:
        return any(optimizer.finished for optimizer in self.all)

    @property
    def run_steps(self) -> int:
        """As an optimizer's, but it changes nothing."""
        return max((each.hub.steps_at_joining for each in self.all if each.hub), default=0)

    def skip_to(self, step: int) -> None:
        for optimizer in self.all:
            optimizer.skip_to(max(step, optimizer.stats().steps))

    @property
    def _is_at_end(self) -> bool:
        return any(each.last_step == each.stats().steps for each in self.all)

    def note_last_step(self) -> None:
        """So that the last checkpoint has the final model: the exact mean, or a hub's weights."""
        for optimizer in self.all:
            optimizer.last_step = optimizer.stats().steps
        if any(optimizer.hub for optimizer in self.all):
            self.finish()

    def leave(self) -> None:
        """After a failure or a signal, which must not end a hub's run for the other sites."""
        for optimizer in self.all:
            if optimizer.hub:
                optimizer.hub.leave()

    def stats(self) -> Stats:
        each = [dataclasses.asdict(optimizer.stats()) for optimizer in self.all]
        names = [field.name for field in dataclasses.fields(Stats)]
        totals = {name: sum(stats[name] for stats in each) for name in names}
        totals["steps"] = max((stats["steps"] for stats in each), default=0)
        return Stats(**totals | {"replicas": each[0]["replicas"] if each else 1})

    def metrics(self) -> dict[str, float]:
        """For the framework's logger."""
        stats = self.stats()
        if stats.compression_ratio is None or stats.overall_ratio is None:
            return {}
        return {
            "gsbp/overall_ratio": stats.overall_ratio,
            "gsbp/compression_ratio": stats.compression_ratio,
            "gsbp/bytes_sent": stats.bytes_sent,
            "gsbp/other_bytes": stats.other_bytes,
            "gsbp/wait_seconds": stats.wait_seconds,
        }
