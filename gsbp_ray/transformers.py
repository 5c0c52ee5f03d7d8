"""Compression for Hugging Face's `Trainer`: `CompressedTrainer(...)`. See docs/trainers.md."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerCallback, TrainerState
from transformers.trainer import OPTIMIZER_NAME, SCHEDULER_NAME, TRAINER_STATE_NAME
from transformers.trainer_callback import ExportableState
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from gsbp_ray.accelerate import CompressedAccelerator
from gsbp_ray.compression.frontends.framework import (
    advance_schedule,
    has_other_ranks,
    hub_access,
    joins_hub,
    take_options,
)
from gsbp_ray.compression.frontends.trainer_waits import LocalMetrics, ReadAhead, gathering
from gsbp_ray.compression.stats import Stats
from gsbp_ray.errors import SetupError
from gsbp_ray.exchange.hub.client.loaders import step_of_run
from gsbp_ray.script import reporting

__all__ = ["CompressedTrainer", "CompressionMixin"]

_Trainer: Any = object  # whichever trainer follows the mixin among a class's bases


class CompressionMixin(_Trainer):
    """Put it before any subclass of `Trainer`: `class Mine(CompressionMixin, SFTTrainer): ...`.

    Args:
        *arguments: Those of the trainer.
        overlap_backward: A node's workers average their gradients beside the backward pass.
        **keywords: Those of the trainer; `CompressedOptimizer`'s `method`, `ratio`, `every`,
            `delay`, `decisions`, `seed`, `workers_per_replica`, `share_state`, `timeout_s` and
            `join`; and the method's own as the mapping `options`.
    """

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        if Trainer in cls.__mro__[: cls.__mro__.index(CompressionMixin)]:
            raise SetupError(
                f"{cls.__name__} would train without compression: put CompressionMixin before the "
                "trainer among its bases"
            )

    def __init__(self, *arguments: Any, overlap_backward: bool = False, **keywords: Any) -> None:
        if not hasattr(self, "_compression_options"):  # or `gsbp run` has given them
            self._compression_options = take_options(keywords), overlap_backward
        self._local_metrics, self._read_ahead = LocalMetrics(), ReadAhead()
        super().__init__(*arguments, **keywords)
        self._own_hooks = _Hooks(self.accelerator)
        self.callback_handler.callbacks.insert(0, self._own_hooks)
        self._is_emergency = False
        for callback in self.callback_handler.callbacks:
            if manager := getattr(callback, "jit_manager", None):
                save = manager.execute_jit_checkpoint
                manager.execute_jit_checkpoint = partial(self._save_on_signal, save)

    def stats(self) -> Stats:
        """This replica's totals, during or after `train`."""
        return self.accelerator.stats()

    def global_weights(self) -> AbstractContextManager[None]:
        """Inside, the model is the same on every rank. In training, all ranks enter."""
        return self.accelerator.global_weights() if self.is_in_train else nullcontext()

    def shared_weights(self) -> AbstractContextManager[None]:
        """For an average of the weights; see `CompressedOptimizer.shared_weights`."""
        return self.accelerator.shared_weights() if self.is_in_train else nullcontext()

    def create_accelerator_and_postprocess(self) -> None:
        super().create_accelerator_and_postprocess()
        CompressedAccelerator._take_over(self.accelerator, *self._compression_options)
        self.accelerator._next_loader_trains = False

    def evaluate(self, *arguments: Any, **keywords: Any) -> Any:
        """On the global weights, with the trainer's own `arguments` and `keywords`."""
        with self.global_weights():
            return super().evaluate(*arguments, **keywords)

    def predict(self, *arguments: Any, **keywords: Any) -> Any:
        """On the global weights, with the trainer's own `arguments` and `keywords`."""
        with self.global_weights():
            return super().predict(*arguments, **keywords)

    def _inner_training_loop(
        self, *arguments: Any, resume_from_checkpoint: str | None = None, **keywords: Any
    ) -> Any:
        """A site goes on from where a hub's run has come to, as if from a checkpoint."""
        loop, checkpoint = (
            partial(super()._inner_training_loop, *arguments, **keywords),
            resume_from_checkpoint,
        )
        if not (access := hub_access(self._compression_options[0])):
            return loop(resume_from_checkpoint=checkpoint)
        files = list(Path(checkpoint).absolute().iterdir()) if checkpoint else []
        stateful = [*self.callback_handler.callbacks, self.control]
        stateful = [each for each in stateful if isinstance(each, ExportableState)]
        state = TrainerState(train_batch_size=self._train_batch_size, stateful_callbacks=stateful)
        state.compute_steps(self.args, self.args.max_steps)
        for path in (each for each in files if each.name == TRAINER_STATE_NAME):
            state = TrainerState.load_from_json(path)
        if (step := step_of_run(access)) <= state.global_step:
            return loop(resume_from_checkpoint=checkpoint)
        with tempfile.TemporaryDirectory() as folder:
            for path in files:
                if path.name != TRAINER_STATE_NAME:
                    Path(folder, path.name).symlink_to(path)
            self._own_hooks.steps_missed, state.global_step = step - state.global_step, step
            state.save_to_json(Path(folder, TRAINER_STATE_NAME))
            return loop(resume_from_checkpoint=folder)

    def get_train_dataloader(self) -> Any:
        self.accelerator._next_loader_trains = True
        return super().get_train_dataloader()

    def get_batch_samples(self, batches: Iterator[Any], count: int, device: torch.device) -> Any:
        """The next `count` of `batches`, with the number of all ranks' tokens on the `device`."""
        plain, ahead = super().get_batch_samples, self.accelerator._compressed.steps_in_flight()
        waits = self.args.average_tokens_across_devices and self.args.world_size > 1
        is_plain = getattr(plain, "__func__", None) is Trainer.get_batch_samples
        if not (waits and is_plain and (ahead or self._read_ahead.holds_some_of(batches))):
            return plain(batches, count, device)

        def own_tokens(batch: Any) -> Any:
            with gathering(self.accelerator, lambda _, tensor, **__: tensor):
                return self._get_num_items_in_batch([batch], device)

        return self._read_ahead.take(batches, count, ahead * count, own_tokens)

    def compute_loss(self, model: torch.nn.Module, *arguments: Any, **keywords: Any) -> Any:
        """The trainer's own for the `model`, with its `arguments` and `keywords`."""
        compute = partial(super().compute_loss, model, *arguments, **keywords)
        if not (model.training and hasattr(self, "_metrics") and has_other_ranks()):
            return compute()
        return self._local_metrics.around(compute, self.accelerator)

    def log(self, logs: dict[str, float], *arguments: Any, **keywords: Any) -> None:
        """`logs` of training get the exchange's totals. `arguments` and `keywords` pass on."""
        if "learning_rate" in logs or "train_runtime" in logs:  # which all ranks come to
            self._local_metrics.merge(self)
        figures = logs | {"epoch": self.state.epoch}
        reporting.pass_on(figures, self.state.global_step, self.state.max_steps)
        if "loss" in logs or "train_loss" in logs:
            logs.update(self.accelerator._compressed.metrics())
        super().log(logs, *arguments, **keywords)

    def _save_checkpoint(self, model: Any, trial: Any, *arguments: Any, **keywords: Any) -> None:
        optimizers, is_whole = self.accelerator._compressed, not self.args.save_only_model
        saving = optimizers.saving_alone() if self._is_emergency else optimizers.saving()
        with saving, self.accelerator._as_under_fsdp():
            super()._save_checkpoint(model, trial, *arguments, **keywords)
        if is_whole and not self._is_emergency:
            name = f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
            folder = Path(self._get_output_dir(trial), name)
            optimizers.save_rank_states(folder, folder / TRAINER_STATE_NAME)

    def _save_on_signal(self, save: Callable[[], None]) -> None:
        """Each rank gets to it at a moment of its own."""
        # With a best step, the trainer would wait for all ranks before it looks for that folder.
        self._is_emergency, best, self.state.best_global_step = True, self.state.best_global_step, 0
        try:
            save()
        finally:
            self._is_emergency, self.state.best_global_step = False, best
            self.accelerator._compressed.leave()

    def store_flos(self) -> None:
        if not self._is_emergency:  # it sums over the ranks
            super().store_flos()

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """Not onto the GPU, as the trainer would: the file may hold the states of all ranks."""
        if not checkpoint:
            return
        files = {OPTIMIZER_NAME: self.optimizer, SCHEDULER_NAME: self.lr_scheduler}
        if self.is_fsdp_enabled:
            with self.accelerator._as_under_fsdp():
                super()._load_optimizer_and_scheduler(checkpoint)
        elif all(Path(checkpoint, name).is_file() for name in files):
            for name, target in files.items():
                path = Path(checkpoint, name)
                target.load_state_dict(torch.load(path, "cpu", weights_only=True, mmap=True))
        if Path(checkpoint, SCHEDULER_NAME).is_file():  # a late site's stand-in has none
            self.accelerator._compressed.load_rank_states(checkpoint)


class CompressedTrainer(CompressionMixin, Trainer):
    """Takes the place of `Trainer`, with the `arguments` and `keywords` of `CompressionMixin`."""


class _Hooks(TrainerCallback):
    def __init__(self, accelerator: CompressedAccelerator) -> None:
        self._accelerator, self.steps_missed = accelerator, 0

    def on_train_begin(self, args: Any, state: Any, *_: Any, lr_scheduler: Any, **__: Any) -> None:
        if joins_hub(self._accelerator._options):
            self._accelerator._compressed.skip_to(state.global_step)
            missed, self.steps_missed = self.steps_missed, 0
            advance_schedule(lr_scheduler, missed)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step >= state.max_steps:
            self._accelerator._compressed.note_last_step()
        control.should_training_stop |= self._accelerator.finished

    def on_train_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        if args.load_best_model_at_end:  # without a shared disk, only rank 0 has found it
            self._accelerator._compressed.follow_rank_0(state.best_model_checkpoint is not None)
        self._accelerator.finish()
