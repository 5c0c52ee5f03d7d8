"""Compression for Lightning: `Trainer(strategy=CompressedStrategy())`. See docs/trainers.md."""

import os
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import lightning.pytorch as pl
from lightning.fabric.utilities.data import _set_sampler_epoch, sized_len
from lightning.pytorch.callbacks import (
    Callback,
    LearningRateMonitor,
    StochasticWeightAveraging,
    WeightAveraging,
)
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy, ParallelStrategy
from lightning.pytorch.trainer.connectors.data_connector import _parse_num_batches
from lightning.pytorch.trainer.states import RunningStage
from torch.distributed.device_mesh import init_device_mesh
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from gsbp_ray.compression.frontends.framework import (
    FrameworkOptimizer,
    Optimizers,
    accept_portable_states,
    advance_schedule,
    compress,
    has_peers,
    hub_access,
    joins_hub,
    take_options,
)
from gsbp_ray.compression.replica.sharding import is_sharded
from gsbp_ray.compression.state.portable_state import on_the_host
from gsbp_ray.compression.stats import Stats
from gsbp_ray.errors import SetupError
from gsbp_ray.exchange.hub.client.loaders import divide_epochs, skip_batches, step_of_run
from gsbp_ray.script import reporting

__all__ = ["CompressedShardedStrategy", "CompressedStrategy"]


class _Compression(ParallelStrategy):
    """What both strategies do. With the base of theirs, a `DDPStrategy` can become one."""

    optimizers: list[Optimizer]

    def _begin(self, options: dict[str, Any], overlap_backward: bool) -> None:
        self._options, self._overlaps_backward = options, overlap_backward
        self._compressed, self._final_stats = Optimizers(), Optimizers().stats()
        self._validating, self._has_begun = ExitStack(), False
        self._position: tuple[int, int, int] | None = None  # a late site's epoch, batch and step
        self._is_emergency = False  # a checkpoint then waits for no other rank

    def stats(self) -> Stats:
        """This replica's totals, during or after `fit`."""
        return self._compressed.stats() if self._compressed.all else self._final_stats

    def global_weights(self) -> Any:
        """A context in which the model is the same on every rank. All ranks enter."""
        return self._compressed.global_weights()

    def shared_weights(self) -> Any:
        """A context for an average of your own; see `CompressedOptimizer.shared_weights`."""
        return self._compressed.shared_weights()

    def setup(self, trainer: pl.Trainer) -> None:
        super().setup(trainer)
        # Not as a logger, since Lightning picks the checkpoints' folder by the loggers.
        connector: Any = trainer._logger_connector
        connector.log_metrics = partial(log_and_pass_on, connector)

    def process_dataloader(self, dataloader: object) -> object:
        assert self.lightning_module is not None
        trainer, access = self.lightning_module.trainer, hub_access(self._options)
        if access and trainer.training and isinstance(dataloader, DataLoader):
            divide_epochs(dataloader, access)
            # From the hub, since `estimated_stepping_batches` comes here before any optimizer.
            if not self._has_begun and (steps := step_of_run(access)) > trainer.global_step:
                self._skip_to_the_run(trainer, dataloader, steps)
        return dataloader

    def _skip_to_the_run(self, trainer: pl.Trainer, loader: DataLoader[Any], steps: int) -> None:
        """A site goes on from where a hub's run has come to. `_Hooks` moves the loops there."""
        length, accumulated = sized_len(loader), trainer.accumulate_grad_batches
        limit = length and _parse_num_batches(
            RunningStage.TRAINING, length, trainer.limit_train_batches
        )
        epoch, within = divmod(steps, -(-int(limit) // accumulated) if limit else steps + 1)
        _set_sampler_epoch(loader, epoch)
        skip_batches(loader, within * accumulated)
        self._position = epoch, within * accumulated * bool(length), steps

    def setup_optimizers(self, trainer: pl.Trainer) -> None:
        super().setup_optimizers(trainer)
        callbacks: list[Callback] = trainer.callbacks
        if not has_peers(self._options):
            for plain in self.optimizers:
                accept_portable_states(plain)
            return
        if any(isinstance(callback, StochasticWeightAveraging) for callback in callbacks):
            raise SetupError(
                "StochasticWeightAveraging would average each rank's own weights: use Lightning's "
                "WeightAveraging callback instead"
            )
        signals: Any = trainer._signal_connector
        requeue = partial(type(signals)._slurm_sigusr_handler_fn, signals)
        signals._slurm_sigusr_handler_fn = partial(self._requeue, requeue)
        model = self.lightning_module
        self.optimizers = [compress(each, model, self._options) for each in self.optimizers]
        self._compressed = Optimizers(self.optimizers)
        for optimizer in self._compressed.all:
            # Lightning refuses to clip for an optimizer that could unscale the gradients itself.
            optimizer._step_supports_amp_scaling = False
        # Lightning calls a strategy's hooks after the callbacks', which is too late for these.
        ordered: list[Callback] = [_Hooks(self)]
        for callback in callbacks:
            if isinstance(callback, WeightAveraging):
                hooks = "on_train_batch_end", "on_train_epoch_end"
                ordered += _within(self.shared_weights, callback, *hooks)
            elif isinstance(callback, LearningRateMonitor):
                hooks = "on_train_batch_start", "on_train_epoch_start"
                ordered += _within(self._inner_optimizers, callback, "on_train_start", *hooks)
            else:
                ordered.append(callback)
        callbacks[:] = ordered

    @contextmanager
    def _inner_optimizers(self) -> Iterator[None]:
        """For a callback that names an optimizer by its class, and finds it by its scheduler."""
        compressed = self.optimizers[:]
        self.optimizers[:] = [optimizer.wrapped for optimizer in self._compressed.all]
        try:
            yield
        finally:
            self.optimizers[:] = compressed

    def backward(self, *arguments: Any, **keywords: Any) -> Any:
        assert self.lightning_module is not None
        accumulates = self.lightning_module.trainer.fit_loop._should_accumulate
        overlaps = self._overlaps_backward and not accumulates()
        with self._compressed.overlap_backward() if overlaps else nullcontext():
            return super().backward(*arguments, **keywords)

    def optimizer_step(
        self, optimizer: Optimizer, closure: Callable[[], Any], model: Any = None, **kwargs: Any
    ) -> Any:
        plugin = self.precision_plugin
        scaler = getattr(plugin, "scaler", None)
        if scaler is None or not isinstance(optimizer, FrameworkOptimizer):
            return super().optimizer_step(optimizer, closure, model, **kwargs)
        loss = closure()
        scaler.unscale_(optimizer)
        plugin._after_closure(model or self.lightning_module, optimizer)
        # With this, the scaler steps on a rank that has overflowed too, whose peers wait for it.
        optimizer._step_supports_amp_scaling = True
        try:
            scaler.step(optimizer, **kwargs)
        finally:
            optimizer._step_supports_amp_scaling = False
        scaler.update()
        return loss

    def _requeue(self, handler: Callable[..., None], *signal: Any) -> None:
        """SLURM's signal reaches each rank at a moment of its own."""
        self._is_emergency = True
        try:
            handler(*signal)
        finally:
            self._is_emergency = False

    def barrier(self, *arguments: Any, **keywords: Any) -> None:
        if not self._is_emergency:
            super().barrier(*arguments, **keywords)

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return obj if self._is_emergency else super().broadcast(obj, src)

    def reduce_boolean_decision(self, decision: bool, all: bool = True) -> bool:
        return decision if self._is_emergency else super().reduce_boolean_decision(decision, all)

    def lightning_module_state_dict(self) -> dict[str, Any]:
        if self._is_emergency:
            return super().lightning_module_state_dict()
        with self._compressed.saving():
            state = super().lightning_module_state_dict()
            # Copies, before the ranks' own weights come back.
            for name, tensor in state.items() if self._compressed.all else ():
                if is_sharded(tensor):
                    state[name] = tensor.clone()
                elif self.is_global_zero:
                    state[name] = on_the_host(tensor)
            return state

    def optimizer_state(self, optimizer: Optimizer) -> dict[str, Any]:
        if isinstance(optimizer, FrameworkOptimizer) and self._is_emergency:
            return optimizer.plain_state()
        return super().optimizer_state(getattr(optimizer, "wrapped", optimizer))

    def save_checkpoint(self, checkpoint: Any, filepath: Any, *more: Any, **keywords: Any) -> None:
        is_whole = "optimizer_states" in checkpoint and not self._is_emergency
        super().save_checkpoint(checkpoint, filepath, *more, **keywords)
        if is_whole:
            self._compressed.save_rank_states(_rank_folder(filepath), filepath)

    def remove_checkpoint(self, filepath: Any) -> None:
        if self.is_global_zero and not os.path.islink(filepath):
            shutil.rmtree(_rank_folder(filepath), ignore_errors=True)
        super().remove_checkpoint(filepath)

    def load_checkpoint(self, checkpoint_path: Any, *arguments: Any, **keywords: Any) -> Any:
        self._loaded_from = checkpoint_path
        return super().load_checkpoint(checkpoint_path, *arguments, **keywords)

    def on_validation_end(self) -> None:
        self._validating.close()

    def on_train_end(self) -> None:
        self._compressed.finish()  # again, for the buffers of an average that a callback has loaded

    def teardown(self) -> None:
        """A checkpoint that is saved from here on has the global weights, and plain states."""
        self._validating.close()
        self._is_emergency = self._has_begun = False
        if self._compressed.all:
            assert self.lightning_module is not None
            callbacks: list[Callback] = self.lightning_module.trainer.callbacks
            callbacks[:] = [each for each in callbacks if not isinstance(each, _Hooks | _Around)]
            self._final_stats = self.stats()
            self.optimizers = [optimizer.wrapped for optimizer in self._compressed.all]
            self._compressed = Optimizers()
        super().teardown()


class CompressedStrategy(_Compression, DDPStrategy):
    """Takes the place of `strategy="ddp"`.

    Args:
        overlap_backward: A node's workers average their gradients beside a step's last backward
            pass, as in DDP. No rank may then skip a backward pass that the others take.
        **keywords: `CompressedOptimizer`'s `method`, `ratio`, `every`, `delay`, `decisions`,
            `seed`, `workers_per_replica`, `share_state`, `timeout_s` and `join`; the method's own
            as the mapping `options`; and those of `DDPStrategy` that concern its processes, such
            as `start_method`.
    """

    strategy_name = "gsbp"

    def __init__(self, *, overlap_backward: bool = False, **keywords: Any) -> None:
        options = take_options(keywords)
        super().__init__(**keywords)
        if unused := [*self._ddp_kwargs, *["ddp_comm_hook"] * bool(self._ddp_comm_hook)]:
            raise SetupError(
                f"CompressedStrategy has no argument {unused[0]}. It does without DDP's wrapper, "
                "and takes a method's own options as options={...}."
            )
        self._begin(options, overlap_backward)

    @classmethod
    def take_over(cls, strategy: Any, options: dict[str, Any]) -> None:
        """For `gsbp run`: a `DDPStrategy` that a trainer has made becomes one of these."""
        strategy.__class__ = cls
        strategy._begin(options, overlap_backward=False)

    def configure_ddp(self) -> None:
        """The optimizers exchange, so the model stays as it is."""

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        super().load_optimizer_state_dict(checkpoint)
        self._compressed.load_rank_states(_rank_folder(self._loaded_from))


class CompressedShardedStrategy(_Compression, ModelParallelStrategy):
    """Takes the place of `ModelParallelStrategy`, where `configure_model` calls `fully_shard`.

    The module's `device_mesh["data_parallel"]` then has the ranks of one node, or of one site.

    Args:
        **keywords: As for `CompressedStrategy`, with `ModelParallelStrategy`'s
            `save_distributed_checkpoint`, `process_group_backend` and `timeout`.
    """

    def __init__(self, **keywords: Any) -> None:
        self._begin(take_options(keywords), overlap_backward=False)
        super().__init__(tensor_parallel_size=1, **keywords)

    def setup_environment(self) -> None:
        self._data_parallel_size = self.num_nodes * self.num_processes
        super().setup_environment()
        if self.num_nodes > 1 and not joins_hub(self._options):
            self.lightning_module._device_mesh = init_device_mesh(
                self.root_device.type,
                (self.num_nodes, self.num_processes, 1),
                mesh_dim_names=("node", "data_parallel", "tensor_parallel"),
            )

    def load_checkpoint(self, checkpoint_path: Any, *arguments: Any, **keywords: Any) -> Any:
        with self._inner_optimizers():
            checkpoint = super().load_checkpoint(checkpoint_path, *arguments, **keywords)
        self._compressed.load_rank_states(_rank_folder(checkpoint_path))
        return checkpoint


def _rank_folder(checkpoint: Any) -> str:
    """Hidden, so that a script's search for its checkpoints does not find it."""
    folder, name = os.path.split(os.path.realpath(checkpoint))
    return os.path.join(folder, ".gsbp", name)


def log_and_pass_on(
    connector: Any, metrics: dict[str, Any], *arguments: Any, **keywords: Any
) -> None:
    trainer = connector.trainer
    reporting.pass_on(metrics, trainer.global_step, trainer.max_steps)
    type(connector).log_metrics(connector, metrics, *arguments, **keywords)


class _Hooks(Callback):
    def __init__(self, strategy: _Compression) -> None:
        self._strategy = strategy
        self._logged_at = -1

    def on_train_start(self, trainer: pl.Trainer, module: pl.LightningModule) -> None:
        strategy, loop = self._strategy, trainer.fit_loop
        position, strategy._position, strategy._has_begun = strategy._position, None, True
        if position:
            epoch, batch, steps = position
            missed = {"step": steps - trainer.global_step, "epoch": epoch - trainer.current_epoch}
            for config in trainer.lr_scheduler_configs:
                advance_schedule(config.scheduler, missed[config.interval] // config.frequency)
            inner = loop.epoch_loop
            taken = inner.automatic_optimization.optim_progress.optimizer.step.total
            if not module.automatic_optimization:
                taken = inner.manual_optimization.optim_step_progress.total
            counts = (loop.epoch_progress.total, epoch), (loop.epoch_progress.current, epoch)
            for tracker, count in *counts, (inner.batch_progress.current, batch), (taken, steps):
                vars(tracker).update(dict.fromkeys(vars(tracker), count))
            inner._batches_that_stepped, loop.restarting = steps - 1, True
        if joins_hub(strategy._options) and module.automatic_optimization:
            strategy._compressed.skip_to(trainer.global_step)

    def on_validation_start(self, *_: Any) -> None:
        self._strategy._validating.enter_context(self._strategy._compressed.validating())

    def on_train_batch_end(self, trainer: pl.Trainer, *_: Any) -> None:
        ends_last_epoch = trainer.is_last_batch and trainer.current_epoch + 1 == trainer.max_epochs
        if ends_last_epoch or trainer.global_step == trainer.max_steps:
            self._strategy._compressed.note_last_step()
        if self._strategy._compressed.finished:
            trainer.should_stop = True
        step, every = trainer.global_step, trainer.log_every_n_steps
        if every and step % every == 0 and step != self._logged_at:
            self._logged_at = step
            if metrics := self._strategy._compressed.metrics():
                for logger in trainer.loggers:
                    logger.log_metrics(metrics, step - 1)

    def on_exception(self, *_: Any) -> None:
        self._strategy._is_emergency = True
        self._strategy._compressed.leave()

    def on_train_end(self, *_: Any) -> None:
        self._strategy._compressed.finish()


class _Around(Callback):
    def __init__(self, action: Callable[[], object], hooks: Sequence[str]) -> None:
        for hook in hooks:
            setattr(self, hook, lambda *_, **__: action())


def _within(context: Callable[[], Any], callback: Callback, *hooks: str) -> list[Callback]:
    """The callback between two others, which make these hooks of it run in the context."""
    stack = ExitStack()
    enter = _Around(lambda: stack.enter_context(context()), hooks)
    return [enter, callback, _Around(stack.close, hooks)]
