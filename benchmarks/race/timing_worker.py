"""One of the two hosts in `benchmarks.race.timing`. Rank 0 prints the results as JSON.

The opening and each stretch are a pair: their steps, and the milliseconds of one.
"""

import json
import math
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.race.training import DENSE_START, Training
from benchmarks.race.workloads import WORKLOADS
from gsbp_ray.spec.decisions import MAX_DELAY
from harness.hosts import shape_own_link

# The opening holds the dense start of torch's methods, and the first two reviews of `auto`.
OPENING_STEPS, ROUNDS = 30, 8
STRETCH_S, LONGEST_STRETCH = 0.6, 80
_SEED = 0


def seconds_for(training: Training, steps: int, untimed: int = 0) -> float:
    """On the slower host."""
    dist.barrier()
    training.advance(untimed)
    started = time.perf_counter()
    training.advance(steps)
    seconds = torch.tensor(time.perf_counter() - started)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return float(seconds)


def main() -> None:
    folder, model, settings, rate, burst_kb = sys.argv[1:]
    dist.init_process_group("gloo")
    workload, contenders = WORKLOADS[model](Path(folder)), json.loads(settings)

    def start() -> dict[str, Training]:
        return {
            name: Training(workload, o, workload.steps, _SEED) for name, o in contenders.items()
        }

    for rehearsal in start().values():  # so that no contender is timed while kernels compile
        seconds_for(rehearsal, DENSE_START + 2)
    trainings = start()
    shape_own_link(rate, int(burst_kb))
    results: dict[str, Any] = {}
    latest_step_s = {}
    for name, training in trainings.items():
        latest_step_s[name] = seconds_for(training, OPENING_STEPS) / OPENING_STEPS
        opening = [OPENING_STEPS, round(1000 * latest_step_s[name], 2)]
        results[name] = {"opening": opening, "stretches": []}
    for _ in range(ROUNDS):
        for name, training in trainings.items():
            steps = min(math.ceil(STRETCH_S / latest_step_s[name]), LONGEST_STRETCH)
            # The exchanges that the first steps land had the others' turns to arrive in.
            options = contenders[name]
            untimed = MAX_DELAY if options.get("ratio") == "auto" else options.get("overlap", 0)
            latest_step_s[name] = seconds_for(training, steps, untimed) / steps
            results[name]["stretches"].append([steps, round(1000 * latest_step_s[name], 2)])
    for name, training in trainings.items():
        if training.exchange:
            training.exchange.drain()
            if contenders[name].get("ratio") == "auto":
                results[name]["decisions"] = training.exchange.decisions()
    print(json.dumps(results))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
