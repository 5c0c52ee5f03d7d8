"""Chooses the ratio and the delay with the best quality among those that cost next to no time."""

import statistics
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gsbp_ray.spec.decisions import spell_setting

RATIOS = (30, 50, 70, 100, 140, 200, 300, 500, 700, 1000)
# With a delay, a lower ratio is no better than these: the more often a block is drawn, the more
# its lateness hurts.
LOWEST_RATIO = {0: 30, 1: 30, 2: 100, 3: 100, 4: 100}
# Both make an update land later. A step of delay costs about as much quality as this much ratio.
DELAY_COST = 50
# A setting may make the step this much longer than the fastest one would. The one in use may take
# a little more, so that noise in the timings does not make it change back and forth.
TOLERANCE, TOLERANCE_IN_USE = 0.025, 0.035
# Past these, a run needs clearly more steps for the same quality: this share more for each unit
# of ratio. So a setting there must shorten the step by as much.
MILD_RATIO, MILD_DELAY, STEPS_PER_RATIO = 200, 2, 0.001
# An exchange counts as hidden only within this share of a step, as both vary.
HIDDEN_SHARE = 0.85


class Setting(NamedTuple):
    ratio: float
    delay: int

    def __str__(self) -> str:
        return spell_setting(*self)

    @property
    def steps_needed(self) -> float:
        """For the same quality, relative to a mild setting."""
        excess = max(self.ratio - MILD_RATIO, 0) + DELAY_COST * max(self.delay - MILD_DELAY, 0)
        return 1 + STEPS_PER_RATIO * excess


class Load(NamedTuple):
    """What a replica handles in a step, under some setting."""

    blocks: int
    bytes: float


class Measurement(NamedTuple):
    """In seconds, as one replica saw it."""

    compute: float  # a step without the exchange
    codec_per_block: float
    latency: float  # of one collective call
    per_byte: float

    @classmethod
    def of_slowest(cls, replicas: Sequence["Measurement"]) -> "Measurement":
        """All wait for the slowest processor, while the link's times are the same but for noise."""
        compute, codec, latency, per_byte = zip(*replicas, strict=True)
        link = statistics.median(latency), statistics.median(per_byte)
        return cls(max(compute), max(codec), *link)

    def step_seconds(self, load: Load, delay: int) -> float:
        """The step that these times predict, less what costs the same under every setting."""
        transfer = self.per_byte * load.bytes
        exchange = 2 * self.latency + transfer
        if delay:  # exchanges in flight overlap their latency, but share the link
            exchange = max(max(exchange / delay, transfer) - HIDDEN_SHARE * self.compute, 0)
        return self.compute + self.codec_per_block * load.blocks + exchange


def candidates(delay: int | None) -> list[Setting]:
    """With that delay, or with any; the best quality first."""
    delays = LOWEST_RATIO if delay is None else [delay]
    settings = [
        Setting(float(ratio), steps)
        for steps in delays
        for ratio in RATIOS
        if ratio >= LOWEST_RATIO[steps]
    ]
    return sorted(settings, key=lambda s: (s.ratio + DELAY_COST * s.delay, s.delay))


def choose(
    measured: Measurement, loads: Mapping[Setting, Load], in_use: Setting | None = None
) -> tuple[Setting, str]:
    """The first of `loads` whose step is nearly the fastest, and the reason in words.

    Where that one would lose more in steps than it gains in time, it is an earlier one.
    """
    steps = {setting: measured.step_seconds(load, setting.delay) for setting, load in loads.items()}
    fastest, ranked = min(steps.values()), list(steps)
    chosen = next(
        setting
        for setting in ranked
        if steps[setting] <= fastest * (1 + (TOLERANCE_IN_USE if setting == in_use else TOLERANCE))
    )
    if chosen.steps_needed > 1:
        up_to_it = ranked[: ranked.index(chosen) + 1]
        chosen = min(up_to_it, key=lambda setting: steps[setting] * setting.steps_needed)

    def added(setting: Setting) -> str:
        return f"{steps[setting] / measured.compute - 1:.1%}"

    facts = (
        f"A step computes for {1000 * measured.compute:,.1f} ms; payloads travel at "
        f"{8e-6 / measured.per_byte:,.0f} Mbit/s, with {1000 * measured.latency:,.1f} ms a call."
    )
    if chosen == ranked[0]:
        return chosen, (
            f"{facts} {chosen} adds {added(chosen)} to the step, and is the most accurate "
            "setting that is open to this optimizer."
        )
    better = min(ranked[: ranked.index(chosen)], key=steps.__getitem__)
    return chosen, (
        f"{facts} {chosen} adds {added(chosen)} to the step. Of the settings that would train a "
        f"better model, the fastest is {better}, which would add {added(better)}."
    )
