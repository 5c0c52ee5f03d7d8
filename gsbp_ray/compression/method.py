"""What a compression method is. A method owns its communication, and its state is plain tensors."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from gsbp_ray.collective.channel import Channel, ring_bytes


@dataclass(frozen=True)
class Setup:
    """What a method is told once. It is the same on all replicas, but for `channel.rank`.

    Attributes:
        channel: The collective operations between the replicas, which count their bytes.
        shapes: Those of the trained parameters, in the order that they have in a flat gradient.
        ratio: How many times fewer bytes than dense training the user asked for.
        seed: Of the method's random draws.
        optimizer: The user's own optimizer, or None in a DDP hook.
        reserved_bytes: What a step sends besides the method's own payload.
    """

    channel: Channel
    shapes: Sequence[torch.Size]
    ratio: float
    seed: int
    optimizer: torch.optim.Optimizer | None = None
    reserved_bytes: float = 0

    @property
    def device(self) -> torch.device:
        return self.channel.device

    @cached_property
    def sizes(self) -> list[int]:
        return [shape.numel() for shape in self.shapes]

    @cached_property
    def size(self) -> int:
        """The number of values in all parameters."""
        return sum(self.sizes)

    @property
    def dense_bytes(self) -> float:
        """What a replica would send in a step without compression."""
        return ring_bytes(4 * self.size, self.channel.world_size)

    @property
    def budget(self) -> float:
        """The bytes that the method may send in a step, to reach `ratio`."""
        return self.dense_bytes / self.ratio - self.reserved_bytes

    def ratio_at(self, bytes_per_step: float) -> float:
        """The ratio that a method reaches if it sends `bytes_per_step` of its own."""
        return self.dense_bytes / (bytes_per_step + self.reserved_bytes)

    def zeros(self) -> Tensor:
        """A flat fp32 tensor as large as the model."""
        return torch.zeros(self.size, dtype=torch.float32, device=self.device)


class Method:
    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.channel = setup.channel
        # The exchanges so far.
        self.steps = 0
        # Saved and loaded with the optimizer. Loading writes into these tensors.
        self.state: dict[str, Tensor] = {}
        # If set, the user is warned when it is over the budget.
        self.bytes_per_step: float | None = None

    def generator(self, *, shared: bool) -> torch.Generator:
        """Random numbers for this step, which leave the user's generators alone.

        Args:
            shared: If true, the generator is on the CPU and gives all replicas the same numbers.
                Otherwise it is on the model's device, and gives each replica its own.
        """
        stream = 0 if shared else 1 + self.channel.rank
        generator = torch.Generator("cpu" if shared else self.setup.device)
        return generator.manual_seed(hash((self.setup.seed, self.steps, stream)) % 2**63)

    def around_optimizer_step(self) -> AbstractContextManager[object]:
        return nullcontext()


class HasProgress(ABC):
    """For our own methods that save more than `state`. A user's may use these names freely."""

    @abstractmethod
    def progress(self) -> dict[str, Any]:
        """Plain values, and tensors on the CPU."""

    @abstractmethod
    def load_progress(self, progress: dict[str, Any]) -> None:
        """Comes before `state` is loaded, and may change which tensors that has."""


class GradientMethod(Method, ABC):
    """Turns each replica's gradient into one gradient that they all apply."""

    @abstractmethod
    def average(self, gradient: Tensor) -> Tensor:
        """Return an estimate of the mean gradient, the same on every replica.

        Args:
            gradient: All of this replica's gradients, as one flat fp32 tensor that is finite and
                free of any loss scale. It may be overwritten.
        """

    def average_in_place(self, gradients: Sequence[Tensor]) -> None:
        """As `average`, for `gradients` that come as one flat tensor for each parameter."""
        mean = self.average(torch.cat(list(gradients)))
        torch._foreach_copy_(list(gradients), mean.split(self.setup.sizes))

    def residual_norm(self) -> float:
        return float(self.state["residual"].norm()) if "residual" in self.state else 0.0


class WeightMethod(Method, ABC):
    """Lets each replica step on its own gradient, and then pulls the replicas' weights together."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.state["global_weights"] = setup.zeros()
        self.shared = self.state["global_weights"].split(setup.sizes)

    @property
    def residual_gain(self) -> float:
        """How far the global weights move in the end, for each unit that the local ones did."""
        return 1.0

    def start(self, weights: Sequence[Tensor]) -> None:
        """Take the weights that all replicas start from."""
        torch._foreach_copy_(self.shared, list(weights))

    def note_load(self, weights: Sequence[Tensor]) -> None:
        """The script has loaded these weights since the last step."""

    @abstractmethod
    def synchronize(self, weights: Sequence[Tensor], learning_rate: float) -> None:
        """Runs after each local step, and changes the flat fp32 `weights` in place."""

    def drain(self, weights: Sequence[Tensor]) -> None:
        """Land every exchange that is in flight."""

    @abstractmethod
    def decline(self, channel: Channel) -> None:
        """Answer the next exchange's roll call as a replica that has stopped."""

    @abstractmethod
    def global_weights(self, channel: Channel, weights: Sequence[Tensor]) -> Sequence[Tensor]:
        """Follows `decline`. It may overwrite `weights`, but leaves no other trace."""

    def continue_run(self, progress: dict[str, Any], steps: int) -> None:
        """Before the first step: another set of replicas has taken `steps`, and saved this."""

    def residual_norm(self, weights: Sequence[Tensor]) -> float:
        distances = [torch.dist(x, w) for x, w in zip(self.shared, weights, strict=True)]
        return float(torch.stack(distances).norm())
