"""What every workload offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gsbp_ray.training.precision import uses_bf16

Split = Literal["validation", "test"]


class Workload(ABC):
    """One rank's part. `folder` holds the data."""

    rate: float
    momentum: float = 0.9
    schedule: Mapping[str, Any] = {}  # the fields of an `OptimizerSpec` that shape the rate
    may_use_bf16 = False  # where the processor has it

    def __init__(self, folder: Path) -> None:
        self.bf16 = self.may_use_bf16 and uses_bf16("auto", torch.device("cpu"))

    @abstractmethod
    def model(self) -> nn.Module: ...

    @abstractmethod
    def optimizer(self, model: nn.Module, lr: float, momentum: float) -> torch.optim.Optimizer: ...

    @abstractmethod
    def batches(self, seed: int) -> Iterator[Any]: ...

    @abstractmethod
    def backward(self, model: nn.Module, batch: Any) -> None: ...

    def autocast(self) -> torch.autocast:
        return torch.autocast("cpu", torch.bfloat16, enabled=self.bf16)


class ScoredWorkload(Workload):
    steps: int  # of the run that methods are tuned on, and whose dense result is the target
    score: str  # what methods are compared by
    replicas = 2

    @abstractmethod
    def evaluate(self, model: nn.Module, split: Split) -> dict[str, float]:
        """All ranks call it, with the same weights."""


def own_part(tensor: Tensor) -> Tensor:
    return tensor.tensor_split(dist.get_world_size())[dist.get_rank()]


def mean_over_ranks(total: Tensor, count: int) -> float:
    dist.all_reduce(total)
    return round(float(total) / count, 4)
