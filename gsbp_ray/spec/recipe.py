"""The parts of a spec that say how a model is trained."""

import math
from typing import Annotated, Any, Literal

from pydantic import Field, ValidationInfo, field_validator

from gsbp_ray.spec.fields import Line, Number, Options, Section, Whole, names_own_code

DEFAULT_RATES = {"sgd": 0.1, "adamw": 0.001}

MAX_EPOCHS = 100_000


class OptimizerSpec(Section):
    name: str = "sgd"
    lr: Number | None = Field(None, gt=0, le=1e6)
    momentum: Number = Field(0.9, ge=0, lt=1)
    nesterov: bool = True
    weight_decay: Number = Field(0.0005, ge=0, le=10)
    clip_norm: Number | None = Field(None, gt=0, le=1e9)
    schedule: Literal["linear", "cosine", "constant", "step"] = "linear"
    warmup_fraction: Number = Field(0.15, ge=0, lt=1)
    milestones: list[Annotated[Number, Field(gt=0, lt=1)]] = Field([0.5, 0.75], max_length=100)
    gamma: Number = Field(0.1, gt=0, le=1)
    beta2: Number = Field(0.999, ge=0, lt=1)
    decay_norms_and_biases: bool = True
    options: Options = Field({})

    @field_validator("name")
    @classmethod
    def _is_known(cls, name: str) -> str:
        if name not in DEFAULT_RATES and not names_own_code(name):
            raise ValueError(f"unknown optimizer {name[:200]!r}; use sgd, adamw or module:factory")
        return name

    @field_validator("options")
    @classmethod
    def _are_for_a_factory(cls, options: Options, info: ValidationInfo) -> Options:
        if options and info.data.get("name") in DEFAULT_RATES:
            raise ValueError("only a package.module:factory takes options")
        if taken := options.keys() & {"lr", "weight_decay"}:
            raise ValueError(f"give it as optimizer.{min(taken)}")
        return options

    @field_validator("lr")
    @classmethod
    def _default_by_name(cls, lr: float | None, info: ValidationInfo) -> float | None:
        return lr or DEFAULT_RATES.get(info.data.get("name", ""), DEFAULT_RATES["adamw"])

    def rate_at(self, step: int, total_steps: int) -> float:
        """The learning rate of a step, counted from 0."""
        assert self.lr is not None
        warmup = math.floor(self.warmup_fraction * total_steps)
        if step < warmup:
            return self.lr * (step + 1) / warmup
        if self.schedule == "step":
            return self.lr * self.gamma ** sum(step >= at * total_steps for at in self.milestones)
        done = (step - warmup) / (total_steps - warmup)
        factors = {"linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2, "constant": 1}
        return self.lr * factors[self.schedule]


class TrainingSpec(Section):
    epochs: Whole = Field(14, ge=1, le=MAX_EPOCHS)
    batch_size: Whole = Field(32, ge=1, le=65_536)
    seed: Whole = Field(0, ge=0, lt=2**32)
    max_steps: Whole | None = Field(None, ge=1, le=10**9)
    precision: Literal["fp32", "bf16", "auto"] = "fp32"
    log_every_steps: Whole = Field(10, ge=1, le=10**9)
    eval_every_steps: Whole | None = Field(None, ge=1, le=10**9)
    loss: Line | None = Field(None, max_length=200)
    tensorboard: bool = False
    mlflow: bool = False
    wandb: bool = False
    accumulation: Whole = Field(1, ge=1, le=4096)
    label_smoothing: Number = Field(0, ge=0, lt=1)
    mixup: Number = Field(0, ge=0, le=100)
    cutmix: Number = Field(0, ge=0, le=100)
    ema_decay: Number | None = Field(None, gt=0, lt=1)
    gradient_checkpointing: bool = False
    compile: bool = False
    loader_processes: Whole | None = Field(None, ge=0, le=256)

    @field_validator("label_smoothing")
    @classmethod
    def _is_for_our_loss(cls, smoothing: Any, info: ValidationInfo) -> Any:
        if smoothing and info.data.get("loss"):
            raise ValueError("with training.loss, smoothing is for that loss to do")
        return smoothing

    @field_validator("loss")
    @classmethod
    def _is_a_factory(cls, loss: str | None) -> str | None:
        if loss and not names_own_code(loss):
            raise ValueError("expected package.module:factory")
        return loss


class CheckpointSpec(Section):
    every_s: Number | None = Field(600, ge=1, le=10**7)
    every_steps: Whole | None = Field(None, ge=1, le=10**9)
    keep: Whole = Field(2, ge=1, le=1000)
    keep_best: bool = False
