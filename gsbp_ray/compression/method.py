"""What a compression method is. It says what is exchanged, and its state is plain tensors."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from gsbp_ray.compression.replica.local_weights import LocalWeights
from gsbp_ray.compression.replica.parameters import to_host
from gsbp_ray.compression.rounds.round import Layout, Round
from gsbp_ray.compression.rounds.timing import Timings
from gsbp_ray.spec.decisions import RoundPlan
from gsbp_ray.transport.channel import Channel, ring_bytes

if TYPE_CHECKING:
    from gsbp_ray.compression.gsbp.budget import Budget
    from gsbp_ray.compression.gsbp.drift import Drift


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
        widths: For each parameter that is a table, of which a step trains only some rows, the
            length of a row. For the others it is 0.
    """

    channel: Channel
    shapes: Sequence[torch.Size]
    ratio: float
    seed: int
    optimizer: torch.optim.Optimizer | None = None
    reserved_bytes: float = 0
    widths: Sequence[int] = ()

    @property
    def device(self) -> torch.device:
        return self.channel.device

    @property
    def replicas(self) -> int:
        return self.channel.world_size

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
        return ring_bytes(4 * self.size, self.replicas)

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
    """What the two kinds of method share."""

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

    def tensors_to_save(self) -> dict[str, Any]:
        return {"exchanges": self.steps, "method": {n: to_host(t) for n, t in self.state.items()}}

    def load_tensors(self, saved: Mapping[str, Any]) -> None:
        self.steps = saved["exchanges"]
        for name, tensor in self.state.items():
            if name in saved["method"]:  # an earlier format may lack one, which then starts afresh
                tensor.copy_(saved["method"][name])

    def around_optimizer_step(self) -> AbstractContextManager[object]:
        return nullcontext()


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
    """Lets each replica step on its own gradient, and pulls the replicas' weights together.

    It says what a round holds, and the exchange says when one starts and lands.
    """

    # Where the method's options set the period and the delay. Otherwise the user's plan does.
    own_plan: RoundPlan | None = None
    # Whether the first step has a round whatever the period, which lands at once.
    has_opening_round = False
    drift: "Drift | None" = None  # where the method corrects replicas whose data differ
    shared: tuple[Tensor, ...]  # each tensor's part of `state["shared_weights"]`

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.timings = Timings(setup.device)
        # False once the script edits the weights all the time: an update then counts only once.
        self.uses_gain = True

    @abstractmethod
    def layout(self, plan: RoundPlan, step: int, span: int) -> Layout:
        """Of a round that starts after `step`, and has `span` steps' bytes."""

    @abstractmethod
    def encode(
        self, round_: Round, local: LocalWeights, rate: float, is_edited: Tensor | None
    ) -> None:
        """Fill the round's header and payload, or withhold that if the flag `is_edited` is set."""

    def reduce(self, round_: Round, rows: Tensor) -> Tensor:
        """One row from the replicas' `rows`, if the layout has shares. It touches no weights."""
        raise NotImplementedError

    @abstractmethod
    def land(self, round_: Round, local: LocalWeights) -> None:
        """Apply a round that has arrived."""

    def configure(self, plan: RoundPlan) -> None:
        """The next steps and rounds follow this plan."""

    def budget(self) -> "Budget | None":
        """What each plan buys. None for a method with a plan of its own."""
        return None

    def own_share(self) -> float:
        """How much of this replica's residual the mean of all residuals is expected to hold."""
        return 1.0

    def has_caught_up(self) -> bool:
        """Whether the shared weights are as good a model as the replicas' mean."""
        return False

    def restart(self, weights: Mapping[int, Tensor]) -> None:
        """These tensors now have these values on all replicas."""
        for index, values in weights.items():
            self.shared[index].copy_(values)

    def cancel(self, round_: Round) -> None:
        """This round will not land."""

    def notes(self) -> dict[str, Any]:
        """What is saved besides `state`: plain values, and tensors on the CPU."""
        return {}

    def refit(self, saved: dict[str, Any]) -> dict[str, Any]:
        """Comes first in loading: the `saved` state, as this method can take it."""
        return saved

    def load_notes(self, saved: dict[str, Any], local: LocalWeights) -> bool:
        """Comes last in loading the `saved` state. Returns whether its rounds can still land."""
        return True
