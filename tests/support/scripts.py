"""A small training script that can go through either entry point."""

import warnings

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gsbp_ray

FORMS = ["optimizer", "hook"]
INPUTS, CLASSES = 32, 4


def mlp(seed=0, width=96):
    torch.manual_seed(seed)
    hidden = [nn.Linear(INPUTS, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()]
    return nn.Sequential(*hidden, nn.Linear(width, CLASSES))


def batch(rank, step, size=32):
    """Labels come from one fixed linear map, so there is something to learn."""
    teacher = torch.randn(INPUTS, CLASSES, generator=torch.Generator().manual_seed(1))
    inputs = torch.randn(size, INPUTS, generator=torch.Generator().manual_seed(1000 * step + rank))
    return inputs, (inputs @ teacher).argmax(1)


def loss_of(model, rank, step, size=32):
    inputs, labels = batch(rank, step, size)
    parameter = next(model.parameters())
    logits = model(inputs.to(parameter))
    return nn.functional.cross_entropy(logits.float(), labels.to(parameter.device))


def flat(model):
    return torch.cat([parameter.detach().float().flatten() for parameter in model.parameters()])


def all_equal(tensors):
    return all(torch.equal(tensor, tensors[0]) for tensor in tensors)


class Script:
    """`form` is "optimizer", "hook", or to compare with, stock "ddp" or "none" for no exchange."""

    def __init__(self, form, model=None, method=None, ratio=20, inner=None, ddp=None, **options):
        method = method or ("topk" if form == "hook" else "gsbp")
        self.form, self.model = form, mlp() if model is None else model
        self.inner = inner or torch.optim.SGD(self.model.parameters(), lr=0.05, momentum=0.9)
        self.module, self.optimizer = self.model, self.inner
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            if form == "optimizer":
                self.exchange = self.optimizer = gsbp_ray.CompressedOptimizer(
                    self.inner, self.model, method, ratio, **options
                )
            elif form != "none":
                self.module = DistributedDataParallel(self.model, **(ddp or {}))
                if form == "hook":
                    self.exchange = gsbp_ray.register_ddp_hook(
                        self.module, method, ratio, **options
                    )
        self.warnings = [str(warning.message) for warning in caught]

    def train(self, rank, steps, first=0, loss=loss_of):
        for step in range(first, first + steps):
            self.optimizer.zero_grad()
            loss(self.module, rank, step).backward()
            self.optimizer.step()
        return self

    def weights(self, **how):
        """The global ones."""
        if self.form == "ddp":
            return flat(self.model)
        with self.exchange.global_weights(**how):
            return flat(self.model)

    def test_loss(self):
        with self.exchange.global_weights(), torch.no_grad():
            return float(loss_of(self.model, 999, 999, size=1000))

    def state(self):
        state = {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}
        return state | ({"hook": self.exchange.state_dict()} if self.form == "hook" else {})

    def load(self, state):
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        if self.form == "hook":
            self.exchange.load_state_dict(state["hook"])
        return self

    @property
    def method(self):
        return self.exchange._synchronizer.method

    @property
    def rounds(self):
        return self.exchange._synchronizer.exchange
