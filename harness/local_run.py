"""The jobs' training loop over plain processes, without Ray."""

import os
import signal

import safetensors.torch
import torch
import torch.distributed as dist

from gsbp_ray.records.run import Run
from gsbp_ray.runs.storage import Storage
from gsbp_ray.spec.job import JobSpec
from gsbp_ray.training.loop import Trainer
from gsbp_ray.transport.torch_transport import TorchTransport
from harness.ranks import DEADLINE_S, KILLED, run_ranks


def run_locally(storage, **spec):
    return continue_locally(create_run(storage, **spec))


def last_metric(storage, **spec):
    return list(run_locally(storage, **spec).metrics.read())[-1]


def create_run(storage, **spec):
    return Storage(str(storage)).create(Run(spec=JobSpec.model_validate(spec)))


def continue_locally(folder, workers=None, last_step=None, deadline_s=DEADLINE_S):
    """With `last_step`, the workers are killed after it."""
    run = folder.read_run()
    arguments = run, folder, folder.begin_attempt(), last_step
    workers, killing = workers or run.spec.cluster.workers, last_step is not None
    ends = run_ranks(workers, _work, *arguments, deadline_s=deadline_s, may_be_killed=killing)
    assert ends == [KILLED if killing else None] * workers, f"step {last_step} is not reached"
    return folder


def load_model(folder, which="last"):
    return safetensors.torch.load(b"".join(folder.read_model(which)))


def _work(rank, run, folder, attempt, last_step):
    trainer = Trainer(run, folder, TorchTransport(), torch.device("cpu"), attempt)
    after_step = trainer._after_step

    def go_on_or_die(step, meter):
        left = after_step(step, meter)
        if step == last_step:
            try:
                dist.barrier()  # fails where a peer has passed it, and is dead already
            finally:
                os.kill(os.getpid(), signal.SIGKILL)
        return left

    trainer._after_step = go_on_or_die
    trainer.train()
