"""The jobs' training loop over plain processes, without Ray."""

import safetensors.torch
import torch

from gsbp_ray.collective.transport import Transport
from gsbp_ray.runs.storage import Storage
from gsbp_ray.spec.job import JobSpec
from gsbp_ray.spec.records import Run
from gsbp_ray.training.loop import Trainer
from harness.ranks import DEADLINE_S, run_ranks


def run_locally(storage, **spec):
    return continue_locally(create_run(storage, **spec))


def last_metric(storage, **spec):
    return list(run_locally(storage, **spec).metrics.read())[-1]


def create_run(storage, **spec):
    return Storage(str(storage)).create(Run(spec=JobSpec.model_validate(spec)))


def continue_locally(folder, workers=None, last_step=None, deadline_s=DEADLINE_S):
    """With `last_step`, the workers leave after it as if killed."""
    run = folder.read_run()
    arguments = run, folder, folder.begin_attempt(), last_step
    run_ranks(workers or run.spec.cluster.workers, _work, *arguments, deadline_s=deadline_s)
    return folder


def load_model(folder, which="last"):
    return safetensors.torch.load(b"".join(folder.read_model(which)))


def _work(rank, run, folder, attempt, last_step):
    trainer = Trainer(run, folder, Transport(), torch.device("cpu"), attempt)
    pause = trainer._pause
    trainer._pause = lambda step, meter: pause(step, meter) or step == last_step
    trainer.train()
