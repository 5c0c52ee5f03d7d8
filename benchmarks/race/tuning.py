"""Trains runs or reads their saved scores, and tunes each contender on validation data."""

import math
from dataclasses import dataclass
from pathlib import Path

import gsbp_ray
from benchmarks import saved
from benchmarks.race.contenders import RACES, RACING, VARIANTS, Contender
from benchmarks.race.search import rounded_rate, search
from benchmarks.training import Options, train_and_score
from benchmarks.workloads.base import ScoredWorkload, Split
from harness.ranks import run_ranks

TUNING_SEED = 0
_DEADLINE_S = 3600

Scores = dict[str, float]  # none where training diverged


@dataclass(frozen=True)
class Runs:
    """A model's runs in one suite. Given the data's `folder`, missing ones are trained."""

    suite: str
    model: str
    workload: type[ScoredWorkload]
    folder: Path | None

    def tune(self, name: str, contender: Contender) -> Options:
        def loss_of(options: Options) -> float:
            searched = " ".join(f"{key}={options[key]}" for key in ("lr", *contender.knobs))
            run = f"{name}/{searched}", options, self.workload.steps, TUNING_SEED, "validation"
            return self._scores(*run).get("loss", math.inf)

        rate = rounded_rate(self.workload.rate * contender.rate_factor)
        start = {"lr": rate, "momentum": self.workload.momentum} | contender.options
        return search(start, contender.knobs, contender.trials, loss_of)

    def test(self, name: str, options: Options, steps: int, seed: int) -> Scores:
        return self._scores(f"{name}/{steps}/{seed}", options, steps, seed, "test")

    def train(self, options: Options, steps: int, seed: int, split: Split) -> Scores:
        run = train_and_score, self.workload, self.folder, options, steps, seed, split
        try:
            scores = run_ranks(self.workload.replicas, *run, deadline_s=_DEADLINE_S)[0]
        except gsbp_ray.NonFiniteError:
            return {}
        return scores if math.isfinite(scores["loss"]) else {}

    def _scores(self, label: str, options: Options, steps: int, seed: int, split: Split) -> Scores:
        trial = f"{self.model}/{label}"
        if self.folder and trial not in saved.load(self.suite):
            saved.add(self.suite, trial, self.train(options, steps, seed, split))
        return saved.load(self.suite)[trial]


def tuned(model: str, name: str, folder: Path | None = None) -> Options:
    """The best settings of a contender in the race."""
    if name in VARIANTS:
        base, changes = VARIANTS[name]
        return tuned(model, base, folder) | changes
    race, contender = RACES[model], RACING[name]
    if race.settings_from:
        start = tuned(race.settings_from, name, folder) | {"lr": race.workload.rate}
        contender = Contender(start, knobs={}, trials=3)
    return Runs("race_tuning", model, race.workload, folder).tune(name, contender)
