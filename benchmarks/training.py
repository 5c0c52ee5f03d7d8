"""One rank's training under any method."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.algorithms.model_averaging import utils as averaging
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.nn.parallel import DistributedDataParallel

from benchmarks.workloads.base import ScoredWorkload, Split, Workload
from gsbp_ray.compression.frontends.framework import FrameworkOptimizer
from gsbp_ray.spec.decisions import RoundPlan
from gsbp_ray.spec.recipe import OptimizerSpec

# torch's PowerSGD and post-local SGD both begin with dense steps.
DENSE_START = 10
_ONE_BUCKET_MB = 1024

Options = dict[str, Any]  # the `method`, any `lr` and `momentum`, and the method's own


class Training:
    """`method` is "none", one of torch's that begin with "ddp", or a method of gsbp_ray."""

    def __init__(self, workload: Workload, options: Options, steps: int, seed: int) -> None:
        options = dict(options)
        self._method, lr = options.pop("method"), options.pop("lr", None) or workload.rate
        self._schedule = OptimizerSpec(lr=lr, **workload.schedule)
        self._workload, self._steps, self._done = workload, steps, 0
        self._batches = workload.batches(seed)
        torch.manual_seed(seed)
        self.model = workload.model()
        self._module: nn.Module = self.model
        self._optimizer = workload.optimizer(
            self.model, lr, options.pop("momentum", workload.momentum)
        )
        self._options = options
        self._averager: PeriodicModelAverager | None = None
        self.exchange: FrameworkOptimizer | None = None
        if self._method.startswith("ddp"):
            self._module = self._with_ddp(**options)
        elif self._method != "none":
            self._optimizer = self.exchange = FrameworkOptimizer(
                self._optimizer, self.model, self._method, seed=seed, **options
            )

    def advance(self, steps: int, least_s: float = 0) -> None:
        """A step sleeps out the rest of `least_s`, as if an accelerator did its work."""
        for step in range(self._done, self._done + steps):
            ends_at = time.monotonic() + least_s
            for group in self._optimizer.param_groups:
                group["lr"] = self._schedule.rate_at(step, self._steps)
            self._optimizer.zero_grad()
            # Past its dense start, post-local SGD has no use for DDP, and is faster without.
            is_local = self._averager and step >= DENSE_START
            self._workload.backward(self.model if is_local else self._module, next(self._batches))
            if least_s:
                time.sleep(max(ends_at - time.monotonic(), 0))
            self._optimizer.step()
            if self._averager:
                self._averager.average_parameters(self.model.parameters())
        self._done += steps

    def complete(self, least_s: float = 0, after_step: Callable[[], None] = lambda: None) -> None:
        """Leaves the final weights in the model. A site follows its run's step, and its end."""
        exchange = self.exchange
        self._done = max(self._done, exchange.run_steps if exchange else 0)
        while self._done < self._steps and not (exchange and exchange.finished):
            self.advance(1, least_s)
            after_step()
        if exchange:
            exchange.finish()

    def period_and_delay(self) -> tuple[int, int]:
        """The steps between two exchanges, and from an exchange's start to its landing."""
        if not self.exchange:
            return self._options.get("period", 1), 0
        decisions, method = self.exchange.decisions(), self.exchange.method_in_use
        plan = RoundPlan.of(decisions[-1]) if decisions else method.own_plan
        return plan.every, plan.delay

    def has_found_that_data_differ(self) -> bool:
        drift = self.exchange and getattr(self.exchange.method_in_use, "drift", None)
        return bool(drift and drift.survey.data_differ)

    def drain(self) -> None:
        if self.exchange:
            self.exchange.drain()

    def evaluate(self, split: Split, exact: bool = True) -> dict[str, float]:
        if self._averager:
            averaging.average_parameters(self.model.parameters(), dist.group.WORLD)
        shared: AbstractContextManager[None] = (
            self.exchange.global_weights(exact=exact) if self.exchange else nullcontext()
        )
        with shared, torch.no_grad():
            return self._workload.evaluate(self.model, split)

    def _with_ddp(self, rank: int = 0, period: int = 0) -> DistributedDataParallel:
        # Over gloo, PowerSGD's hook aborts when two buckets' calls come in different orders.
        bucket_mb = _ONE_BUCKET_MB if self._method == "ddp powersgd" else None
        ddp = DistributedDataParallel(
            self.model,
            bucket_cap_mb=bucket_mb,
            forward_sync_buffers=False,
            gradient_as_bucket_view=True,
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
    rank: int,
    workload: type[ScoredWorkload],
    folder: Path,
    options: Options,
    steps: int,
    seed: int,
    split: Split,
) -> dict[str, float]:
    training = Training(workload(folder), options, steps, seed)
    training.advance(steps)
    ratio = training.exchange and training.exchange.stats().compression_ratio
    return training.evaluate(split) | ({"ratio": round(ratio, 1)} if ratio else {})
