"""One training run, written once for each framework as its users would, with or without us."""

import os
from importlib import import_module

import torch.distributed as dist

FRAMEWORKS = ["lightning", "transformers", "accelerate", "ray_train"]


def script_of(framework):
    return import_module(f"{__name__}.with_{framework}")


def pretend_launched():
    """Frameworks look for a launcher's variables, although the process group is there."""
    rank, ranks = str(dist.get_rank()), str(dist.get_world_size())
    launched = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    launched |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1", "OMP_NUM_THREADS": "1"}
    os.environ |= launched | os.environ


def train(framework, recipe, folder):
    """On one rank of a process group. Returns what the run has shown."""
    pretend_launched()
    folder.mkdir(parents=True, exist_ok=True)
    return script_of(framework).train(recipe, folder).finished()
