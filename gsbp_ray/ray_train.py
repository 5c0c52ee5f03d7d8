"""Compression for a training function of your own in Ray Train. See docs/trainers.md."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import ray.train
import ray.train.torch
import torch
from torch import nn
from torch.optim import Optimizer

from gsbp_ray.compression.frontends.framework import FrameworkOptimizer, Optimizers, compress
from gsbp_ray.errors import SetupError
from gsbp_ray.script import reporting

__all__ = ["prepare", "report", "restore"]

FORMAT = 1
MODEL_FILE, STATE_FILE = "model.pt", "training_state.pt"


def prepare(
    model: nn.Module, optimizer: Optimizer | Sequence[Optimizer], **options: Any
) -> tuple[nn.Module, FrameworkOptimizer]:
    """Takes the place of `ray.train.torch.prepare_model`. Returns the model and the optimizer.

    Args:
        model: It is moved to the worker's device, and not wrapped in DDP.
        optimizer: The model's optimizer, or a list of them.
        **options: The other arguments of `CompressedOptimizer`, but for `group`.
    """
    model = ray.train.torch.prepare_model(model, parallel_strategy=None)
    (compressed := compress(optimizer, model, options)).follow_evaluation_mode()
    return model, compressed


def report(
    metrics: Mapping[str, Any],
    optimizer: FrameworkOptimizer,
    checkpoint: Mapping[str, Any] | None = None,
) -> None:
    """Takes the place of `ray.train.report`. All workers call it.

    Args:
        metrics: Your own. The ratio, the bytes and the waiting time are added.
        optimizer: What `prepare` returned.
        checkpoint: If given, a checkpoint is saved with the global weights, each worker's own
            state, and these values of yours, such as the epoch and a scheduler's state.
    """
    reporting.pass_on(metrics)
    metrics = dict(metrics) | Optimizers([optimizer]).metrics()
    with tempfile.TemporaryDirectory() as folder:
        saved = None
        if checkpoint is not None:
            with (optimizers := Optimizers([optimizer])).saving():
                if ray.train.get_context().get_world_rank() == 0:
                    state = {"format": FORMAT, "optimizer": optimizer.state_dict()}
                    torch.save(optimizer.trained_model.state_dict(), Path(folder, MODEL_FILE))
                    torch.save(state | {"own": dict(checkpoint)}, Path(folder, STATE_FILE))
            optimizers.save_rank_states(folder, folder)
            saved = ray.train.Checkpoint.from_directory(folder)
        ray.train.report(metrics, checkpoint=saved)


def restore(
    optimizer: FrameworkOptimizer, checkpoint: ray.train.Checkpoint | None = None
) -> dict[str, Any]:
    """Load the model and the optimizer. Returns the values that you gave `report`, if any.

    Args:
        optimizer: What `prepare` returned. There may be more or fewer workers than before.
        checkpoint: One that `report` saved; by default, the run's latest.
    """
    if not (checkpoint := checkpoint or ray.train.get_checkpoint()):
        return {}
    with checkpoint.as_directory() as folder:
        if not Path(folder, STATE_FILE).exists():
            raise SetupError(f"{checkpoint.path} was not saved by gsbp_ray.ray_train.report")
        weights, state = (
            torch.load(Path(folder, name), "cpu", weights_only=True)
            for name in (MODEL_FILE, STATE_FILE)
        )
        if state["format"] != FORMAT:
            raise SetupError(f"{checkpoint.path} has format {state['format']}, and not {FORMAT}")
        optimizer.trained_model.load_state_dict(weights)
        optimizer.load_state_dict(state["optimizer"])
        Optimizers([optimizer]).load_rank_states(folder)
    return state["own"]
