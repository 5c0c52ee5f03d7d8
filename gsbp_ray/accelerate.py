"""Compression for Accelerate: `CompressedAccelerator()`. See docs/trainers.md."""

import dataclasses
import gc
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

from accelerate import Accelerator, ParallelismConfig
from accelerate.scheduler import AcceleratedScheduler
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from gsbp_ray.compression.frontends.framework import (
    FrameworkOptimizer,
    Optimizers,
    accept_portable_states,
    advance_schedule,
    compress,
    has_other_ranks,
    has_peers,
    hub_access,
    nodes_to_replicate,
    take_options,
)
from gsbp_ray.compression.stats import Stats
from gsbp_ray.errors import SetupError
from gsbp_ray.exchange.hub.client.loaders import divide_epochs, pass_batches_through, skip_batches
from gsbp_ray.script import reporting

__all__ = ["CompressedAccelerator"]


class CompressedAccelerator(Accelerator):
    """Takes the place of `Accelerator`: it compresses each optimizer, and leaves out DDP.

    Args:
        *arguments: Those of `Accelerator`.
        overlap_backward: A node's workers average their gradients beside a step's last backward
            pass, as in DDP. Every rank must then call `backward` equally often.
        **keywords: Those of `Accelerator`; `CompressedOptimizer`'s `method`, `ratio`, `every`,
            `delay`, `decisions`, `seed`, `workers_per_replica`, `share_state`, `timeout_s` and
            `join`; and the method's own as the mapping `options`.
    """

    dataloader_config: Any
    _has_called_finish = False
    _has_own_loop = True  # or else a framework validates, and stops with a hub's run

    def __init__(self, *arguments: Any, overlap_backward: bool = False, **keywords: Any) -> None:
        options = take_options(keywords)
        super().__init__(*arguments, **keywords)
        self._begin(options, overlap_backward)

    @classmethod
    def _take_over(cls, accelerator: Any, options: dict[str, Any], overlap_backward: bool) -> None:
        """For a framework that makes its `Accelerator` itself."""
        accelerator.__class__ = cls
        accelerator._has_own_loop = False
        accelerator._begin(options, overlap_backward)

    def _begin(self, options: dict[str, Any], overlap_backward: bool) -> None:
        self._overlaps_backward = overlap_backward
        self._next_loader_trains, self._has_begun = True, False
        self._divided = 0, 1  # the steps of a whole epoch, and the sites that share it
        self._options, kind = options, self.distributed_type.value
        splits = self.parallelism_config and self.parallelism_config.non_data_parallel_size > 1
        if splits or not (kind == "NO" or kind.startswith("MULTI_") or self.is_fsdp2):
            raise SetupError(
                f"gsbp-ray takes the place of DDP, and cannot work under {kind} or with tensor "
                "parallelism. For a model that does not fit one GPU, use FSDP with "
                "fsdp_version 2."
            )
        if self.is_fsdp2 and not self.parallelism_config:
            self._shard_inside_nodes()
        self.register_load_state_pre_hook(self._note_folder)

    def _shard_inside_nodes(self) -> None:
        if (nodes := nodes_to_replicate(self._options)) > 1:
            sizes = {"dp_replicate_size": nodes, "dp_shard_size": self.num_processes // nodes}
            self.state.parallelism_config = config = ParallelismConfig(**sizes)
            self.state.device_mesh = config.get_device_mesh(self.device.type)

    def _note_folder(self, _: Any, folder: str) -> None:
        self._loaded_from = folder

    @contextmanager
    def _as_under_fsdp(self) -> Iterator[None]:
        """For torch's code that saves and loads shards, which may take a step of its own."""
        own = {each: each.optimizer for each in self._optimizers if self.is_fsdp2}
        for prepared, optimizer in own.items():
            prepared.optimizer = getattr(optimizer, "wrapped", optimizer)
        try:
            yield
        finally:
            for prepared, optimizer in own.items():
                prepared.optimizer = optimizer

    @property
    def _compressed(self) -> Optimizers:
        return Optimizers([prepared.optimizer for prepared in self._optimizers])

    @property
    def finished(self) -> bool:
        """Whether a hub's run has ended. Until `finish`, the training loader then gives nothing."""
        return self._compressed.finished

    def stats(self) -> Stats:
        """This replica's totals so far."""
        return self._compressed.stats()

    def global_weights(self, exact: bool = False) -> AbstractContextManager[None]:
        """Inside, the models are the same on every rank, or their `exact` mean. All ranks enter."""
        return self._compressed.global_weights(exact)

    def shared_weights(self) -> AbstractContextManager[None]:
        """For an average of the weights; see `CompressedOptimizer.shared_weights`."""
        return self._compressed.shared_weights()

    def finish(self) -> None:
        """Leave the global weights in the models. All ranks call it, as `end_training` does."""
        self._compressed.finish()
        self._has_called_finish = True

    def backward(self, loss: Any, **keywords: Any) -> None:
        """As `Accelerator.backward`, with its `loss` and `keywords`."""
        overlaps = self._overlaps_backward and self.sync_gradients
        with self._compressed.overlap_backward() if overlaps else nullcontext():
            super().backward(loss, **keywords)

    def prepare(self, *objects: Any, device_placement: Any = None) -> Any:
        """As `Accelerator.prepare`, with its `objects` and `device_placement`."""
        # Models first, in whatever order they come, since an optimizer needs its own.
        placements = device_placement or [None] * len(objects)
        prepared = [
            self.prepare_model(each, placement)
            if isinstance(each, nn.Module) and not self.is_fsdp2
            else each
            for each, placement in zip(objects, placements, strict=True)
        ]
        was_divided = self._divided[1] > 1
        result = super().prepare(*prepared, device_placement=device_placement)
        for each in self._optimizers if self.is_fsdp2 and has_peers(self._options) else ():
            if not isinstance(each.optimizer, FrameworkOptimizer):  # only now it has the shards
                each.optimizer = self._compress(each.optimizer)
        if self._divided[1] > 1 and not was_divided:
            for scheduler in self._schedulers:
                if scheduler.step_with_optimizer:
                    self._shorten(scheduler)
        return result

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        """Prepare `model` with its `device_placement`, as in `evaluation_mode`: without DDP."""
        return super().prepare_model(model, device_placement, evaluation_mode=True)

    def prepare_optimizer(self, optimizer: Optimizer, device_placement: Any = None) -> Any:
        """Compress `optimizer`, whose state goes to its model's device unless `device_placement`
        is False."""
        if getattr(optimizer, "_is_accelerate_prepared", False) or self.is_fsdp2:
            return super().prepare_optimizer(optimizer, device_placement)
        if not has_peers(self._options):
            accept_portable_states(optimizer)
            return super().prepare_optimizer(optimizer, device_placement)
        if device_placement is not False:
            optimizer.load_state_dict(optimizer.state_dict())
        return super().prepare_optimizer(self._compress(optimizer), False)

    def _compress(self, optimizer: Optimizer) -> FrameworkOptimizer:
        trained = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        models = [model for model in self._models if not trained.isdisjoint(model.parameters())]
        if not models:
            raise SetupError("prepare the optimizer's model before it, or together with it")
        model = models[0] if len(models) == 1 else nn.ModuleList(models)
        compressed = compress(optimizer, model, self._options)
        if self._has_own_loop:
            compressed.follow_evaluation_mode()
        return compressed

    def prepare_data_loader(
        self,
        data_loader: DataLoader,
        device_placement: Any = None,
        slice_fn_for_dispatch: Any = None,
    ) -> Any:
        """As `Accelerator.prepare_data_loader`, with its `data_loader`, `device_placement` and
        `slice_fn_for_dispatch`.

        Each rank reads a stream for training itself. One for validation still comes from rank 0,
        since only then does `gather_for_metrics` leave out what fills the last batch.
        """
        config, trains = self.dataloader_config, self._next_loader_trains
        self._next_loader_trains = False

        if (
            trains
            and has_other_ranks()
            and config.dispatch_batches is None
            and data_loader.batch_size
        ):
            self.dataloader_config = dataclasses.replace(config, dispatch_batches=False)
        try:
            prepared = super().prepare_data_loader(
                data_loader, device_placement, slice_fn_for_dispatch
            )
        finally:
            self.dataloader_config = config
        if trains and (access := hub_access(self._options)):
            whole = self._steps_in_epoch(data_loader)
            self._divided = whole, divide_epochs(prepared.base_dataloader, access)
            if self._has_own_loop:
                pass_batches_through(prepared, partial(self._with_the_run, prepared))
        return prepared

    def _steps_in_epoch(self, loader: Any) -> int:
        """0 for a stream without a length."""
        try:
            return -(-len(loader) // self.gradient_accumulation_steps)
        except TypeError:
            return 0

    def _shorten(self, prepared: AcceleratedScheduler) -> None:
        """One that was made for undivided epochs takes a step for each site, as for each rank."""
        (whole, parts), scheduler = self._divided, prepared.scheduler
        length = _length_of(scheduler)
        if whole and length and length % whole == 0:
            step = prepared.step

            def steps(*arguments: Any, **keywords: Any) -> None:
                for _ in range(parts):
                    if scheduler.last_epoch < length:
                        step(*arguments, **keywords)

            prepared.step, prepared.repeats = steps, parts

    def _with_the_run(self, loader: Any, batches: Iterator[Any]) -> Iterator[Any]:
        """The training loader begins where a hub's run has come to, and ends with it."""
        if not self._has_begun:
            self._has_begun = True
            self._catch_up(loader)
        for batch in batches:
            if self.finished and not self._has_called_finish:
                loader.end()
                return
            yield batch

    def _catch_up(self, loader: Any) -> None:
        steps, optimizers = self._compressed.run_steps, self._compressed.all
        prepared = [each.scheduler for each in self._schedulers]
        if not steps or any(each not in prepared for each in _schedulers_of(optimizers)):
            return  # nothing tells how often the script steps such a one
        epochs, within = divmod(steps, self._steps_in_epoch(loader) or steps + 1)
        batches = within * self.gradient_accumulation_steps + (epochs and epochs * len(loader))
        skip_batches(loader.base_dataloader, batches)
        self._compressed.skip_to(steps - epochs)  # each of those keeps a step
        for each in self._schedulers:
            if each.step_with_optimizer:
                calls = getattr(each, "repeats", 1) * (each.split_batches or self.num_processes)
                advance_schedule(each.scheduler, (steps - epochs) * calls)

    def save_state(self, *arguments: Any, **keywords: Any) -> Any:
        """As `Accelerator.save_state`, with its `arguments` and `keywords`. All ranks call it."""
        with self._compressed.saving(), self._as_under_fsdp():
            folder = super().save_state(*arguments, **keywords)
        self._compressed.save_rank_states(folder, folder)
        return folder

    def load_state(self, *arguments: Any, **keywords: Any) -> Any:
        """As `Accelerator.load_state`, with its `arguments` and `keywords`."""
        self._has_begun = True  # the script goes on from there by itself
        with self._as_under_fsdp():
            # The file may hold the states of all ranks, which a GPU has no room for.
            result = super().load_state(*arguments, **{"map_location": "cpu"} | keywords)
        self._compressed.load_rank_states(self._loaded_from)
        return result

    def log(
        self, values: dict[str, Any], step: int | None = None, *arguments: Any, **keywords: Any
    ) -> None:
        """Log `values` and the exchange's totals at `step`, with `Accelerator.log`'s `arguments`
        and `keywords`."""
        reporting.pass_on(values, step)
        super().log(values | self._compressed.metrics(), step, *arguments, **keywords)

    def end_training(self) -> None:
        self.finish()
        super().end_training()


def _length_of(scheduler: Any) -> int | None:
    """The steps that it was made for, where torch's or transformers' schedules say so."""
    function = next(iter(getattr(scheduler, "lr_lambdas", ())), None)
    known = vars(scheduler) | getattr(function, "keywords", {})
    names = "num_training_steps", "total_steps", "T_max", "total_iters"
    return next((known[name] for name in names if name in known), None)


def _schedulers_of(optimizers: list[FrameworkOptimizer]) -> list[LRScheduler]:
    """The outermost ones, prepared or not, since an optimizer does not know them."""
    groups = [each.param_groups[0] for each in optimizers]
    found = [each for each in gc.get_objects() if issubclass(type(each), LRScheduler)]
    found = [s for s in found if any(s.optimizer.param_groups[0] is group for group in groups)]
    inner = [part for each in found for part in getattr(each, "_schedulers", ())]
    return [each for each in found if each not in inner]
