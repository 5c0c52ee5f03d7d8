"""Takes a job's first steps with `ratio: auto`, to see what that would choose."""

from itertools import islice

import torch

from gsbp_ray.compression.frontends.optimizer import CompressedOptimizer
from gsbp_ray.compression.rounds.auto import FIRST_PERIOD
from gsbp_ray.compression.rounds.planner import FIRST_GAP
from gsbp_ray.spec.decisions import AUTO, MAX_DELAY, Decision
from gsbp_ray.spec.job import JobSpec
from gsbp_ray.training.batches import Sampler, load_batches
from gsbp_ray.training.parallel import parallelize
from gsbp_ray.training.precision import uses_bf16
from gsbp_ray.training.step import take_step
from gsbp_ray.transport.base import Transport
from gsbp_ray.transport.channel import Channel
from gsbp_ray.workloads.tasks import open_task

_RATE = 1e-6  # the times are the same at any rate, and at this one nothing diverges


def first_decision(spec: JobSpec, transport: Transport, device: torch.device) -> Decision | None:
    """All workers call it. None where they make one replica, which exchanges nothing."""
    own = spec.compression
    options = own.options if own.method == "gsbp" else {}
    # At a fixed ratio they have defaults, which would leave `auto` no choice.
    unset = {} if own.ratio == AUTO else {"every": None, "delay": None}
    spec = spec.changed(
        "compression", method="gsbp", ratio=AUTO, options=options, decisions=None, **unset
    )
    task, bf16 = open_task(spec, device), uses_bf16(spec.training.precision, device)
    parallel = parallelize(spec, task.build_model(), Channel(transport, device))
    sampler = Sampler.of(spec, task.data.train, transport.rank, transport.world_size)
    every = spec.compression.every or FIRST_PERIOD
    # The first review comes with the round after two that were timed have landed.
    steps, weights = FIRST_GAP + MAX_DELAY + 3 * every, sampler.weights
    batches = load_batches(task.training_batch, sampler.steps(0, steps), processes=0)
    for _ in range(steps):
        parts = list(zip(islice(batches, len(weights)), weights, strict=True))
        take_step(task, parallel, parts, _RATE, bf16)
    assert isinstance(parallel.exchange, CompressedOptimizer)
    parallel.exchange.drain()  # so that nothing is in flight when a worker leaves
    return next(reversed(parallel.decisions()), None)
