"""One rank's training under any contender."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.model_averaging import utils as averaging
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.nn.parallel import DistributedDataParallel

import gsbp_ray
from benchmarks.race.contenders import Options
from benchmarks.race.workloads import WORKLOADS, Split, Workload
from gsbp_ray.spec.recipe import OptimizerSpec

# torch's PowerSGD and post-local SGD both begin with dense steps.
DENSE_START = 10


class Training:
    """`method` is "none", one of torch's that begin with "ddp", or a method of gsbp_ray."""

    def __init__(self, workload: Workload, options: Options, steps: int, seed: int) -> None:
        options = dict(options)
        self._method, lr = options.pop("method"), options.pop("lr")
        self._schedule = OptimizerSpec(lr=lr)
        self._workload, self._steps, self._done = workload, steps, 0
        self._batches = workload.batches(seed)
        torch.manual_seed(seed)
        self.model = workload.model()
        self._module: nn.Module = self.model
        self._optimizer = workload.optimizer(self.model, lr, options.pop("momentum"))
        self._averager: PeriodicModelAverager | None = None
        self.exchange: gsbp_ray.CompressedOptimizer | None = None
        if self._method.startswith("ddp"):
            self._module = self._with_ddp(**options)
        elif self._method != "none":
            self._optimizer = self.exchange = gsbp_ray.CompressedOptimizer(
                self._optimizer, self.model, self._method, seed=seed, **options
            )

    def advance(self, steps: int) -> None:
        for step in range(self._done, self._done + steps):
            self._optimizer.param_groups[0]["lr"] = self._schedule.rate_at(step, self._steps)
            self._optimizer.zero_grad()
            # Past its dense start, post-local SGD has no use for DDP, and is faster without.
            is_local = self._averager and step >= DENSE_START
            self._workload.backward(self.model if is_local else self._module, next(self._batches))
            self._optimizer.step()
            if self._averager:
                self._averager.average_parameters(self.model.parameters())
        self._done += steps

    def evaluate(self, split: Split) -> dict[str, float]:
        if self._averager:
            averaging.average_parameters(self.model.parameters(), dist.group.WORLD)
        shared: AbstractContextManager[None] = (
            self.exchange.global_weights() if self.exchange else nullcontext()
        )
        with shared, torch.no_grad():
            return self._workload.evaluate(self.model, split)

    def _with_ddp(self, rank: int = 0, period: int = 0) -> DistributedDataParallel:
        ddp = DistributedDataParallel(
            self.model, forward_sync_buffers=False, gradient_as_bucket_view=True
        )
        if self._method == "ddp fp16":
            ddp.register_comm_hook(None, default_hooks.fp16_compress_hook)
        elif self._method == "ddp powersgd":
            state = powerSGD_hook.PowerSGDState(None, rank, start_powerSGD_iter=DENSE_START)
            ddp.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        elif self._method == "ddp post-local":
            self._averager = PeriodicModelAverager(period, warmup_steps=DENSE_START)
        return ddp


def train_and_score(
    rank: int, folder: Path, model: str, options: Options, steps: int, seed: int, split: Split
) -> dict[str, float]:
    training = Training(WORKLOADS[model](folder), options, steps, seed)
    training.advance(steps)
    ratio = training.exchange and training.exchange.stats().compression_ratio
    scores = training.evaluate(split) | ({"ratio": round(ratio, 1)} if ratio else {})
    if split == "test":  # for a choice between two runs that are too long to repeat
        scores["validation_loss"] = training.evaluate("validation")["loss"]
    return scores
