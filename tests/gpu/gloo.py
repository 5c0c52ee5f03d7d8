"""Every method over gloo, which is what a job's workers use when they share a card."""

from functools import partial

import torch

from gsbp_ray.spec.methods import METHODS
from tests.gpu.checks import run_checks
from tests.gpu.scripts import STEPS, USUAL_CHECKS, learned_weights
from tests.support.scripts import Script, mlp

RATE, MOMENTUM = 0.1, 0.5
# dgc clears the momentum of each value that it sends. At 10x that is 15% of them in every step,
# so hardly any momentum builds up, and its rate must make up for that.
RATES = {"signsgd": 0.001, "dgc": RATE / (1 - MOMENTUM)}


def trains_with(form, method, rank, device):
    model = mlp(seed=rank).to(device)
    inner = torch.optim.SGD(model.parameters(), RATES.get(method, RATE), MOMENTUM)
    return learned_weights(Script(form, model, method, 10, inner).train(rank, STEPS), 0.35)


EVERY_METHOD = {method: partial(trains_with, "optimizer", method) for method in METHODS} | {
    f"{method} as a hook": partial(trains_with, "hook", method)
    for method in ("topk", "dense", "fp16")
}


def main(device_type):
    run_checks("gloo", device_type, {2: EVERY_METHOD | USUAL_CHECKS, 4: USUAL_CHECKS})
