"""The distribution that blocks are drawn from, held entirely in integers.

Every rank must draw the same blocks without being told, on any processor. So all quantities are
fixed-point logarithms, 64 units to a doubling of amplitude (32 to a doubling of energy), and
every function of them is a table.
"""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from gsbp_ray.compression.gsbp.kernels import wire
from gsbp_ray.spec.methods import GsbpOptions

OCTAVE = 64
NO_ENERGY = -16_000
LIKELIHOOD_FLOOR = 0.05
KEPT = round(OCTAVE / 2 * math.log2(0.7))  # the old energy's share of the new one
LEARNED = round(OCTAVE / 2 * math.log2(0.3))
OVERDUE_CYCLES = 3
IN_FLIGHT = -(2**20)  # as an age: the block is not drawn again until its exchange has landed

NOISE_BITS = 12
WEIGHTS = 32 * OCTAVE  # the length of `Tables.weight`
BELOW_MEAN = 16 * OCTAVE  # where `Tables.likelihood` starts
MIX_1, MIX_2 = 0x21F0AAAD, 0x735A2D97  # low-bias multipliers from the hash-prospector project
LOW_32 = 0xFFFFFFFF


class Tables(NamedTuple):
    weight: torch.Tensor  # amplitude as a plain number, by its distance under the largest
    likelihood: torch.Tensor  # by amplitude over the mean
    prior: torch.Tensor  # by age
    noise: torch.Tensor  # Gumbel quantiles times the temperature
    log_age: torch.Tensor
    log_add: torch.Tensor  # what a smaller energy adds to a larger, by their distance
    scale_energy: torch.Tensor  # by scale byte


class Posterior:
    """Each block's energy and age, which all replicas hold alike."""

    def __init__(self, blocks: int, device: torch.device) -> None:
        self.energy = torch.full((blocks,), NO_ENERGY, dtype=torch.int16, device=device)
        self.age = torch.zeros(blocks, dtype=torch.int32, device=device)
        self.workspace: list[Any] = []  # what the kernels keep for as long as the tables stay

    def configure(self, per_step: int, options: GsbpOptions, least_age: int = 1) -> "Posterior":
        """Make the tables for drawing that many blocks in a step. Energies and ages stay.

        A block that is younger than `least_age` is drawn only after all the older ones.
        """
        blocks, device = len(self.age), self.age.device
        cycle = math.ceil(blocks / per_step)
        overdue = math.ceil(OVERDUE_CYCLES * blocks / per_step)
        # Overdue blocks go oldest first, so none waits more than one further cycle.
        ages = overdue + cycle + 2 if options.prior else 2**16
        # A block's key is likelihood + prior + noise, from 1 up; an overdue block's is
        # `overdue_key` + age, which is larger than any of those; that of one in flight is 0.
        self.overdue_age = overdue if options.prior else 2**31 - 1
        tables = _make_tables(ages, options)
        if least_age > 1:
            prior = tables.prior.clone()
            prior[least_age:] += tables.likelihood.max() + tables.noise.max()
            tables = tables._replace(prior=prior)
        self.overdue_key = sum(int(t.max()) for t in tables[1:4]) + 1
        self.key_limit = self.overdue_key + ages
        self.tables, self.workspace = Tables(*(table.to(device) for table in tables)), []
        return self


def log_rate(rate: float) -> int:
    """A learning rate in the units of `Posterior.energy`."""
    return round(OCTAVE * math.log2(min(max(rate, 2.0**-40), 2.0**20)))


def rate_bytes(rate: float, device: torch.device) -> torch.Tensor:
    """Its `log_rate`, as a header holds it."""
    return torch.full((1,), log_rate(rate), dtype=torch.int16, device=device).view(torch.uint8)


def step_salt(seed: int, step: int) -> int:
    """31 bits that make each step's noise its own."""
    mixed = (seed * 0x9E3779B97F4A7C15 + step) * 0xBF58476D1CE4E5B9 % 2**64
    return (mixed ^ mixed >> 31) * 0x94D049BB133111EB % 2**64 >> 33


@lru_cache(maxsize=32)
def _make_tables(ages: int, options: GsbpOptions) -> Tables:
    def table(size: int, function: Callable[[int], float]) -> torch.Tensor:
        values = [round(function(index)) for index in range(size)]
        return torch.tensor(values, dtype=torch.int32, device="cpu")

    def likelihood(index: int) -> float:
        return OCTAVE * math.log2(1 + 2 ** ((index - BELOW_MEAN) / OCTAVE) / LIKELIHOOD_FLOOR)

    def gumbel(index: int) -> float:
        return -OCTAVE * math.log2(-math.log((index + 0.5) / 2**NOISE_BITS))

    return Tables(
        weight=table(WEIGHTS, lambda distance: 2 ** (30 - distance / OCTAVE)),
        likelihood=table(BELOW_MEAN + 32 * OCTAVE, lambda i: options.likelihood * likelihood(i)),
        prior=table(ages, lambda age: options.prior * OCTAVE * math.log2(max(age, 1))),
        noise=table(2**NOISE_BITS, lambda i: options.temperature * (gumbel(i) - gumbel(0))) + 1,
        log_age=table(ages, lambda age: OCTAVE / 2 * math.log2(max(age, 1))),
        log_add=table(4 * OCTAVE, lambda d: OCTAVE / 2 * math.log2(1 + 2 ** (-2 * d / OCTAVE))),
        scale_energy=table(256, _scale_energy),
    )


def _scale_energy(scale: int) -> int:
    if scale in (wire.ZERO, wire.NON_FINITE):
        return 2 * NO_ENERGY  # still nothing after dividing by any learning rate
    return (scale - wire.UNIT) * OCTAVE // 4
