"""The model, data and loss of the stored jobs. Their specs name these, so they must not change.

Inputs are small integers and the forward pass rounds the weights to 64ths. Every sum is then
exact, in whichever order a processor adds it up.
"""

import torch
from torch import nn
from torch.utils.data import TensorDataset

FEATURES, CLASSES = 128, 10


class RoundedLinear(nn.Module):
    def __init__(self, num_classes):
        super().__init__()
        self.weight = nn.Parameter(torch.randint(-4, 5, (num_classes, FEATURES)) / 64)
        self.bias = nn.Parameter(torch.zeros(num_classes))

    def forward(self, inputs):
        return nn.functional.linear(inputs, _rounded(self.weight), _rounded(self.bias))


def _rounded(weight):
    """The gradient passes as if nothing had been rounded."""
    return (weight.detach() * 64).round() / 64 + (weight - weight.detach())


def noisy_patterns():
    generator = torch.Generator().manual_seed(0)
    patterns = torch.randint(-1, 2, (CLASSES, FEATURES), generator=generator)
    labels = torch.arange(600) % CLASSES
    noise = torch.randint(-1, 2, (len(labels), FEATURES), generator=generator)
    inputs = (patterns[labels] + noise).float()
    return TensorDataset(inputs[:560], labels[:560]), TensorDataset(inputs[560:], labels[560:])


def squared_error():
    def loss(logits, labels):
        errors = logits - nn.functional.one_hot(labels, CLASSES)
        return (errors * errors).sum() / 16

    return loss
