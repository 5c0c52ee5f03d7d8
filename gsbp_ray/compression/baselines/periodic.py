"""What methods share whose replicas train alone for some steps between two exchanges."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

from torch import Tensor

from gsbp_ray.compression.baselines.rounded_mean import RoundedMean
from gsbp_ray.compression.checks.status import HEADER_BYTES, withhold_if_edited
from gsbp_ray.compression.method import Setup, WeightMethod
from gsbp_ray.compression.replica.local_weights import LocalWeights
from gsbp_ray.compression.rounds.round import Layout, Round
from gsbp_ray.errors import NonFiniteError
from gsbp_ray.spec.decisions import RoundPlan


class PeriodicMethod(WeightMethod, ABC):
    """A method whose rare rounds work on all of a replica's `weights`, flat and in fp32."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        self.state["shared_weights"] = setup.zeros()
        self.shared = self.state["shared_weights"].split(setup.sizes)

    @abstractmethod
    def write_payload(self, round_: Round, weights: Sequence[Tensor]) -> None: ...

    @abstractmethod
    def apply(self, round_: Round, weights: Sequence[Tensor]) -> None: ...

    def encode(
        self, round_: Round, local: LocalWeights, rate: float, is_edited: Tensor | None
    ) -> None:
        self.write_payload(round_, [local.read(index) for index in range(len(self.shared))])
        withhold_if_edited(round_.sent, is_edited)

    def land(self, round_: Round, local: LocalWeights) -> None:
        self.apply(round_, weights := [local.read(index) for index in range(len(self.shared))])
        for index in local.remainders:  # the others were changed in place
            local.write(index, weights[index])

    def steps_to_afford(self, layout: Layout) -> int:
        """The fewest steps whose budget pays for one round."""
        return math.ceil(layout.bytes_sent(self.setup.replicas) / self.setup.budget)

    def own_share(self) -> float:
        assert self.own_plan
        return 1.0 if self.steps < self.own_plan.every else 1 / self.setup.replicas

    def restart(self, weights: Mapping[int, Tensor]) -> None:
        super().restart(weights)
        for name in self.state.keys() - {"shared_weights"}:
            parts = self.state[name].split(self.setup.sizes)
            for index in weights:
                parts[index].zero_()

    def checked(self, mean: Tensor) -> Tensor:
        if not mean.sum().isfinite():
            raise NonFiniteError(
                f"the weights of a rank hold inf or NaN after {self.steps} steps: training has "
                "diverged. A lower learning rate usually helps."
            )
        return mean


class AveragingMethod(PeriodicMethod, ABC):
    """Its round is the mean of so many values, as often as the ratio allows."""

    def __init__(self, setup: Setup, values: int, precision: str, delay: int = 0) -> None:
        super().__init__(setup)
        self.code = RoundedMean(values, precision, setup.replicas)
        self.every = self.steps_to_afford(self.code.layout)
        self.own_plan = RoundPlan(setup.ratio, self.every, delay)

    def layout(self, plan: RoundPlan, step: int, span: int) -> Layout:
        return self.code.layout

    def reduce(self, round_: Round, rows: Tensor) -> Tensor:
        return self.code.reduce(rows[:, HEADER_BYTES:])
