import torch
from torch import nn

from harness.trainers.recipe import Recipe
from tests.support.scripts import batch, mlp


class Classifier(nn.Module):
    """A row is a sample with its label."""

    def __init__(self):
        super().__init__()
        self.layers = mlp(width=1024)

    def forward(self, rows):
        return nn.functional.cross_entropy(self.layers(rows[:, :-1]).float(), rows[:, -1].long())


def adamw(parameters):
    return torch.optim.AdamW(parameters, lr=0.002)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1)


def rows(count, seed):
    return torch.column_stack(batch(0, seed, count))


def recipe(compression, **changes):
    """Six steps an epoch on two ranks, and four on three."""
    settings = {"make_optimizer": adamw, "rows": rows(192, 0), "held_out": rows(96, 1)}
    settings |= {"compression": compression, "epochs": 4, "accumulation": 2}
    return Recipe(Classifier, **settings | changes)
