"""A small model and made-up data for the example scripts."""

import torch
import torch.distributed as dist
from torch import Tensor, nn

STEPS = 200
_RULE = torch.randn(32, 4, generator=torch.Generator().manual_seed(0))


def make_model(seed: int = 0) -> nn.Module:
    torch.manual_seed(seed)
    layers = [nn.Linear(32, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(256, 4))


def _samples(count: int, seed: int) -> tuple[Tensor, Tensor]:
    inputs = torch.randn(count, 32, generator=torch.Generator().manual_seed(seed))
    return inputs, (inputs @ _RULE).argmax(1)


def data_set(count: int, seed: int) -> list[dict[str, Tensor]]:
    return [{"inputs": x, "labels": y} for x, y in zip(*_samples(count, seed), strict=True)]


def loss_at(model: nn.Module, step: int) -> Tensor:
    inputs, labels = _samples(64, seed=2 + step * dist.get_world_size() + dist.get_rank())
    return nn.functional.cross_entropy(model(inputs), labels)


@torch.no_grad()
def accuracy_of(model: nn.Module) -> Tensor:
    inputs, labels = _samples(2000, seed=1)
    return (model.eval()(inputs).argmax(1) == labels).float().mean()


def report(model: nn.Module, ratio: float | None = 1) -> None:
    accuracy = accuracy_of(model)
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(f"accuracy {accuracy:.3f}, ratio {ratio}")
