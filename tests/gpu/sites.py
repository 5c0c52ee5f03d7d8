"""Three sites at a hub: one of two GPU workers, one of a single GPU worker, and one on the CPU."""

from functools import partial
from tempfile import TemporaryDirectory

import torch
import torch.distributed as dist

from harness.ranks import run_ranks, use_device
from harness.sites import LiveHub
from tests.sites.scripts import train
from tests.support.scripts import mlp

# The hub must not go on without a site that is compiling its kernels.
GRACE_S = 90


def train_on(code, device, data=None):
    """Returns the loss and the weights."""
    result = train(code, make_model=partial(mlp().to, device), step_s=0.003, data=data)
    return result.loss, {name: tensor.cpu() for name, tensor in result.state.items()}


def train_as_worker(rank, code, device_type):
    result = train_on(code, use_device(device_type), data=10 + rank)
    # NCCL may still be sending when this worker's own kernels have ended.
    dist.barrier(dist.new_group(backend="gloo"))
    return result


def main(device_type):
    backend = "nccl" if device_type == "cuda" else "gloo"
    with TemporaryDirectory() as home, LiveHub(home, min=3, grace_s=GRACE_S) as hub:
        lone = [hub.site(train_on, torch.device(kind)) for kind in (device_type, "cpu")]
        results = run_ranks(2, train_as_worker, hub.code, device_type, backend=backend)
        results += [site.result() for site in lone]
        hub.process.result()
        for loss, weights in results:
            assert loss < 0.35, f"the loss is {loss:.3f}"
            torch.testing.assert_close(weights, hub.weights(), rtol=0, atol=0)
        rounds = [len(entry["sites"]) for entry in hub.entries()]
        assert rounds.count(3) > len(rounds) / 2, f"the rounds had so many sites: {rounds}"
