"""Local SGD (Stich, 2019): replicas train alone, and average their weights every H steps."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gsbp_ray.compression.baselines.periodic import AveragingMethod
from gsbp_ray.compression.method import Setup
from gsbp_ray.compression.rounds.round import Round
from gsbp_ray.spec.methods import PrecisionOptions


class LocalSgd(AveragingMethod):
    def __init__(self, setup: Setup, options: PrecisionOptions) -> None:
        super().__init__(setup, setup.size, options.precision)

    def write_payload(self, round_: Round, weights: Sequence[Tensor]) -> None:
        # The change since the last round loses far less to rounding than the weights would.
        self.code.write(round_, torch.cat(list(weights)).sub_(self.state["shared_weights"]))

    def apply(self, round_: Round, weights: Sequence[Tensor]) -> None:
        self.state["shared_weights"] += self.checked(self.code.read(round_, self.setup.size))
        torch._foreach_copy_(list(weights), self.shared)
