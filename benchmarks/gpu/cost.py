"""What `gsbp` adds to one process's step, beside peers that mirror it and no link.

Each figure is a pair: with the plain optimizer, and with `CompressedOptimizer` around it.
"""

import json
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

from benchmarks.gpu import results
from benchmarks.gpu.workloads import TINY_WORKLOADS, WORKLOADS, Workload
from gsbp_ray import CompressedOptimizer
from harness.attempts import attempt_all
from harness.echo import EchoTransport
from harness.ranks import run_ranks, use_device

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}
# The model, the type of its weights, and the replicas. More than two also reduce a share each.
CASES = [(model, dtype, 2) for model in WORKLOADS for dtype in DTYPES]
CASES += [(CASES[-1][0], "fp32", 8)]


class Steps(NamedTuple):
    """How many are taken for each purpose."""

    warm_up: int
    in_a_row: int
    one_by_one: int


# The timed ones are ordinary: the gradients are sampled up to step 16, and again from step 49.
STEPS, FEW_STEPS = Steps(20, 16, 7), Steps(2, 1, 1)


class Stepper:
    """Trains a workload with one of the two optimizers."""

    def __init__(
        self, workload: Workload, optimizer: torch.optim.Optimizer, device: torch.device
    ) -> None:
        self._workload, self._optimizer, self._device = workload, optimizer, device
        self._is_mixed = next(workload.model.parameters()).dtype == torch.float32
        self._synchronize = torch.get_device_module(device).synchronize

    def times_and_memory(self, steps: Steps) -> dict[str, float]:
        """The peak includes the first steps, since a card must have room for those too."""
        is_on_gpu = self._device.type == "cuda"
        if is_on_gpu:
            torch.cuda.reset_peak_memory_stats()
        self._train(steps.warm_up)
        step_ms = self.milliseconds(partial(self._train, steps.in_a_row)) / steps.in_a_row
        host_ms = statistics.median(self._host_ms() for _ in range(steps.one_by_one))
        peak = torch.cuda.max_memory_allocated() if is_on_gpu else torch.nan
        return {"step_ms": step_ms, "host_ms": host_ms, "peak_gib": peak / 2**30}

    def kernels(self) -> dict[str, float]:
        """Those of `optimizer.step()`, with its copies and fills."""
        kind = self._device.type.upper()
        self._backward()
        self._synchronize()
        with profile(activities=[getattr(ProfilerActivity, kind)]) as profiler:
            self._optimizer.step()
            self._synchronize()
        times = [
            event.time_range.elapsed_us()
            for event in profiler.events()
            if event.device_type == getattr(DeviceType, kind) and not event.is_user_annotation
        ]
        if not times:
            raise RuntimeError("the profiler has seen no kernel")
        return {"kernels": len(times), "gpu_ms": sum(times) / 1000}

    def milliseconds(self, action: Callable[[], object], until_done: bool = True) -> float:
        """From an idle GPU, until that is idle again or only until the call returns."""
        self._synchronize()
        started = time.perf_counter()
        action()
        if until_done:
            self._synchronize()
        return 1000 * (time.perf_counter() - started)

    def _host_ms(self) -> float:
        self._backward()
        return self.milliseconds(self._optimizer.step, until_done=False)

    def _train(self, steps: int) -> None:
        for _ in range(steps):
            self._backward()
            self._optimizer.step()

    def _backward(self) -> None:
        self._optimizer.zero_grad()
        with torch.autocast(self._device.type, torch.bfloat16, enabled=self._is_mixed):
            loss = self._workload.loss()
        loss.backward()


def measure(_: int, device_type: str, model: str, dtype: str, replicas: int) -> dict[str, Any]:
    device = use_device(device_type)
    workloads, steps = (WORKLOADS, STEPS) if device_type == "cuda" else (TINY_WORKLOADS, FEW_STEPS)
    torch.manual_seed(0)
    with device:
        workload = workloads[model](DTYPES[dtype])
    plain = Stepper(workload, workload.optimizer, device)
    before = plain.times_and_memory(steps._replace(warm_up=steps.warm_up // 4 + 1))
    optimizer = CompressedOptimizer(
        workload.optimizer, workload.model, group=EchoTransport(replicas), join=""
    )
    compressed = Stepper(workload, optimizer, device)
    after = compressed.times_and_memory(steps)

    def validate() -> None:
        with optimizer.global_weights():
            pass

    validate()  # which compiles its kernels
    global_weights_ms = compressed.milliseconds(validate)
    # Last, since the profiler may slow all later launches.
    after |= compressed.kernels()
    before |= plain.kernels()
    return {
        "parameters": sum(tensor.numel() for tensor in workload.model.parameters()),
        "ratio": round(optimizer.stats().compression_ratio, 1),
        **{name: [round(before[name], 2), round(after[name], 2)] for name in before},
        "global_weights_ms": round(global_weights_ms, 1),
    }


def main(device_type: str) -> None:
    trials = {}

    def add(name: str, *case: Any) -> None:
        # In a process of its own, whose memory and profiler no other case has touched.
        [trials[name]] = run_ranks(1, measure, device_type, *case)
        print(name, json.dumps(trials[name]))
        if device_type == "cuda":
            results.save("gpu_cost", trials)

    names = ("/".join(map(str, case)) for case in CASES)
    attempt_all({name: partial(add, name, *case) for name, case in zip(names, CASES, strict=True)})
