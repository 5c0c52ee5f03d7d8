"""What a run does in any framework, and what it shows."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import torch
import torch.distributed as dist
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from gsbp_ray.spec.recipe import OptimizerSpec

AVERAGING = {"multi_avg_fn": get_ema_multi_avg_fn(0.9), "use_buffers": True}


@dataclass(frozen=True)
class Recipe:
    """The model maps a batch of rows to its loss. Each epoch ends with a validation."""

    make_model: Callable
    make_optimizer: Callable
    rows: torch.Tensor
    held_out: torch.Tensor
    compression: dict | None  # None for the framework's stock DDP
    epochs: int = 1
    batch_size: int = 8
    accumulation: int = 1
    clip_norm: float = 1.0
    bf16: bool = False
    averages: bool = False
    saves: bool = False  # a checkpoint after each epoch
    resumes_from: Path | None = None

    @property
    def steps_per_epoch(self):
        return len(self.rows) // (self.batch_size * self.accumulation * dist.get_world_size())

    def make_schedule(self, optimizer, calls_per_step=1):
        spec, steps = OptimizerSpec(lr=1), self.epochs * self.steps_per_epoch
        return torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda calls: spec.rate_at(min(calls // calls_per_step, steps), steps)
        )

    def make_average(self, model):
        return AveragedModel(model, **AVERAGING)


def flat(tensors):
    return torch.cat([tensor.detach().float().flatten() for tensor in tensors])


@dataclass
class Shown:
    first_weights: torch.Tensor | None = None
    own_weights: torch.Tensor | None = None  # just before the last validation
    validated: list = field(default_factory=list)
    average: torch.Tensor | None = None
    last_weights: torch.Tensor | None = None
    loss: float | None = None  # of the last weights, on the held-out rows
    logged: dict = field(default_factory=dict)
    stats: object = None
    checkpoints: list = field(default_factory=list)
    autocast: bool = False
    # At the start of each step's first forward pass.
    times: list = field(default_factory=list)
    loopback_bytes: list = field(default_factory=list)


class Watch:
    """Sees through a hook on the model which weights each forward pass has."""

    def __init__(self, recipe):
        torch.manual_seed(0)
        self.recipe, self.shown, self.model = recipe, Shown(), recipe.make_model()
        self._passes, self._was_training = 0, True
        self.model.register_forward_pre_hook(self._look)
        next(self.model.children()).register_forward_pre_hook(self._look_inside)

    def __deepcopy__(self, _):
        return self  # a copy of the model keeps the hook

    def finished(self):
        shown, parameters = self.shown, list(self.model.parameters())
        shown.last_weights, self._was_training = flat(parameters), False
        with torch.no_grad():
            shown.loss = float(self.model.eval()(self.recipe.held_out))
        return shown

    def _look_inside(self, layer, _):
        if layer.training:
            self.shown.autocast = torch.is_autocast_enabled("cpu")

    def _look(self, model, _):
        shown, recipe = self.shown, self.recipe
        if model.training:
            self._passes += 1
            if shown.first_weights is None:
                shown.first_weights = flat(model.parameters())
            if self._passes % (recipe.steps_per_epoch * recipe.accumulation) == 0:
                shown.own_weights = flat(model.parameters())
            if (self._passes - 1) % recipe.accumulation == 0:
                shown.times.append(time.perf_counter())
                shown.loopback_bytes.append(psutil.net_io_counters(pernic=True)["lo"].bytes_sent)
        elif self._was_training:
            shown.validated.append(flat(model.parameters()))
        self._was_training = model.training
