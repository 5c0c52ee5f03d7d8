"""A small model and made-up data for the example scripts."""

import os

import torch
import torch.distributed as dist
from torch import Tensor, nn

STEPS = 200
_RULE = torch.randn(32, 4, generator=torch.Generator().manual_seed(0))


def has_gpus(ranks: int = 1) -> bool:
    """Whether this node has one for each of its ranks."""
    return torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", ranks))


def choose_device() -> tuple[torch.device, str]:
    """This rank's device, and the backend that suits it."""
    if not has_gpus():
        return torch.device("cpu"), "gloo"
    torch.cuda.set_device(device := torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0))))
    return device, "nccl"


def make_model(seed: int = 0) -> nn.Module:
    torch.manual_seed(seed)
    layers = [nn.Linear(32, 256), nn.BatchNorm1d(256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(256, 4))


def _samples(count: int, seed: int) -> tuple[Tensor, Tensor]:
    inputs = torch.randn(count, 32, generator=torch.Generator().manual_seed(seed))
    return inputs, (inputs @ _RULE).argmax(1)


def _beside(model: nn.Module, tensors: tuple[Tensor, ...]) -> list[Tensor]:
    return [tensor.to(next(model.parameters()).device) for tensor in tensors]


def data_set(count: int, seed: int) -> list[dict[str, Tensor]]:
    return [{"inputs": x, "labels": y} for x, y in zip(*_samples(count, seed), strict=True)]


def loss_at(model: nn.Module, step: int) -> Tensor:
    seed = 2 + step * dist.get_world_size() + dist.get_rank()
    inputs, labels = _beside(model, _samples(64, seed))
    return nn.functional.cross_entropy(model(inputs), labels)


@torch.no_grad()
def accuracy_of(model: nn.Module) -> Tensor:
    inputs, labels = _beside(model, _samples(2000, seed=1))
    return (model.eval()(inputs).argmax(1) == labels).float().mean()


def report(model: nn.Module, ratio: float | None = None) -> None:
    accuracy = accuracy_of(model)
    if not dist.is_initialized() or dist.get_rank() == 0:
        print(f"accuracy {accuracy:.3f}" + (f", ratio {ratio:.1f}" if ratio else ""))
