"""What all replicas hold alike under `gsbp`, and a hub too: x, the outer momentum, the sampler."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from gsbp_ray.compression.blocks import Blocks
from gsbp_ray.compression.gsbp.kernels import kernels_for
from gsbp_ray.compression.gsbp.kernels.arguments import (
    Allocate,
    Draw,
    DriftUpdate,
    Landing,
    SharedTensors,
)
from gsbp_ray.compression.gsbp.kernels.posterior import Posterior, step_salt
from gsbp_ray.compression.gsbp.update_rule import UpdateRule
from gsbp_ray.compression.replica.local_weights import LocalWeights
from gsbp_ray.spec.decisions import RoundPlan
from gsbp_ray.spec.methods import GsbpOptions

# Updates are judged relative to the learning rate, but never to less than this share of its peak.
_RATE_FLOOR = 0.02


def rate_of_round(rate: float, peak_rate: float, steps: int) -> float:
    """What a round's updates are measured by. Noise grows with the root of its steps."""
    return max(rate, _RATE_FLOOR * peak_rate) * steps**0.5


def copy_start(source: Tensor, target: Tensor) -> Tensor:
    """As many values as both have. Returns the target."""
    target[: len(source)] = source[: len(target)]
    return target


class Sampler:
    """Chooses the blocks of each round. It opens one by drawing them, and learns as that closes."""

    def __init__(self, blocks: int, options: GsbpOptions, seed: int, device: torch.device) -> None:
        self._options, self._seed, self._kernels = options, seed, kernels_for(device)
        self.posterior = Posterior(blocks, device)
        self.on_draw: Callable[[Tensor], None] | None = None
        self._configured: tuple[int, int] | None = None

    def configure(self, rule: UpdateRule, every: int, blocks: int) -> None:
        """For rounds of so many blocks, which come every so many steps."""
        if (wanted := (blocks, -(-rule.least_age // every))) != self._configured:
            self.posterior.configure(blocks, self._options, least_age=wanted[1])
            self._configured = wanted

    def open(self, number: int, blocks: int) -> Draw:
        draw = self._kernels.draw(self.posterior, blocks, step_salt(self._seed, number))
        if self.on_draw:
            self.on_draw(draw.blocks)
        return draw

    def draw_of(self, number: int, blocks: Tensor, ages: Tensor) -> Draw:
        """What `open` gave, if it gave these."""
        checksum = blocks.square().sum(0, keepdim=True) + step_salt(self._seed, number)
        return Draw(blocks, ages, checksum)

    def close(self, draw: Draw, terms: Tensor, rate: Tensor) -> None:
        self._kernels.learn(self.posterior, draw, terms, rate)

    def cancel(self, draw: Draw) -> None:
        self.posterior.age.index_copy_(0, draw.blocks, draw.ages)

    def resize(self, blocks: int, age: int) -> None:
        """Further blocks have that age."""
        earlier, self._configured = self.posterior, None
        self.posterior = Posterior(blocks, earlier.age.device)
        copy_start(earlier.energy, self.posterior.energy)
        copy_start(earlier.age, self.posterior.age.fill_(age))


class SharedState:
    """Whoever lands the same rounds in the same order holds the same state, bit for bit."""

    def __init__(
        self,
        blocks: Blocks,
        rule: UpdateRule,
        options: GsbpOptions,
        seed: int,
        allocate: Allocate | None = None,
    ) -> None:
        self.rule, self.kernels, self._zeros = rule, kernels_for(blocks.device), allocate
        self._allocate(blocks)
        self.sampler = Sampler(self.blocks.count, options, seed, blocks.device)

    def rule_at(self, plan: RoundPlan, uses_gain: bool = True) -> UpdateRule:
        rule = self.rule.at(plan)
        return rule if uses_gain else rule.without_gain()

    def land(
        self,
        rule: UpdateRule,
        landing: Landing,
        local: LocalWeights | None = None,
        update: DriftUpdate | None = None,
    ) -> None:
        """Apply a round to x and the momentum, and to a replica's `local` weights and drift."""
        self.kernels.land(self.blocks, self.tensors, rule, landing, local, update)

    def restart(self, weights: Mapping[int, Tensor]) -> None:
        """These tensors start again from these values, at rest."""
        for index, values in weights.items():
            self.weights[index].copy_(values)
        if self.rule.outer_momentum:
            velocities = self.tensors.velocity.split(self.blocks.sizes)
            cooldowns = self.tensors.cooldown.split(self.blocks.counts)
            for index in weights:
                velocities[index].zero_()
                cooldowns[index].zero_()

    def resize(self, blocks: Blocks) -> None:
        """For a run that has gained tensors, which come last. The sampler is resized apart."""
        earlier = self.tensors
        self._allocate(blocks)
        for source, target in zip(earlier, self.tensors, strict=True):
            copy_start(source, target)

    def momentum(self) -> dict[str, Tensor]:
        """Its tensors by name: none, where the rule has none."""
        _, velocity, cooldown = self.tensors
        return {"velocity": velocity, "cooldown": cooldown} if self.rule.outer_momentum else {}

    def _allocate(self, blocks: Blocks) -> None:
        self.blocks = blocks
        self.tensors = SharedTensors.zeros(blocks, bool(self.rule.outer_momentum), self._zeros)
        self.weights = self.tensors.weights.split(blocks.sizes)
