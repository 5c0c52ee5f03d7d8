"""SmolLM2-135M-Instruct on GSM8K, with a job's model, batches and optimizer."""

from collections.abc import Iterator
from itertools import cycle
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from benchmarks.workloads.base import Workload
from gsbp_ray.spec.job import JobSpec
from gsbp_ray.training.batches import Sampler
from gsbp_ray.training.optimizers import make_optimizer
from gsbp_ray.workloads.tasks import open_task

MODELS: dict[str, dict[str, Any]] = {"LoRA": {"lora_rank": 8}, "all weights": {}}
BATCHES = 4  # they differ in length, so every stretch of a timing takes each once


def spec_of(folder: Path, trained: str, **training: Any) -> dict[str, Any]:
    path = folder / "gsm8k-train.jsonl"
    return {
        "model": {"name": "hf:HuggingFaceTB/SmolLM2-135M-Instruct", **MODELS[trained]},
        "data": {"name": "text", "path": str(path), "validation_fraction": 0.015},
        "training": {"precision": "auto", "seed": 1, **training},
    }


class Chat(Workload):
    may_use_bf16 = True

    def __init__(self, trained: str, folder: Path) -> None:
        super().__init__(folder)
        self._spec = JobSpec(**spec_of(folder, trained))
        self._task = open_task(self._spec, torch.device("cpu"))
        self.rate = self._spec.optimizer.lr

    def model(self) -> nn.Module:
        return self._task.build_model()

    def optimizer(self, model: nn.Module, lr: float, momentum: float) -> torch.optim.Optimizer:
        return make_optimizer(self._spec.optimizer, model)

    def batches(self, seed: int) -> Iterator[Any]:
        samples, rank, ranks = len(self._task.data.train), dist.get_rank(), dist.get_world_size()
        orders = Sampler.of(self._spec, range(samples), rank, ranks).steps(0, BATCHES)
        return cycle([self._task.training_batch(positions) for positions, _ in orders])

    def backward(self, model: nn.Module, batch: Any) -> None:
        with self.autocast():
            loss = self._task.loss(model, batch)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), self._spec.optimizer.clip_norm)
