"""Runs trials or reads their saved scores, and tunes each contender on validation data."""

import math
from dataclasses import dataclass
from pathlib import Path

import gsbp_ray
from benchmarks import machine
from benchmarks.race.contenders import RACING, VARIANTS, Contender, Options
from benchmarks.race.search import rounded_rate, search
from benchmarks.race.training import train_and_score
from benchmarks.race.workloads import WORKLOADS, Split
from harness.ranks import run_ranks

REPLICAS, TUNING_SEED = 2, 0
_DEADLINE_S = 3600

Scores = dict[str, float]  # none where training diverged


@dataclass(frozen=True)
class Trials:
    """A model's trials in one results file. Given the data's `folder`, missing ones run."""

    results: str
    model: str
    folder: Path | None

    def tune(self, name: str, contender: Contender, steps: int) -> Options:
        def loss_of(options: Options) -> float:
            searched = " ".join(f"{key}={options[key]}" for key in ("lr", *contender.knobs))
            return self.validate(f"{name}/{searched}", options, steps).get("loss", math.inf)

        workload = WORKLOADS[self.model]
        rate = rounded_rate(workload.rate * contender.rate_factor)
        start = {"lr": rate, "momentum": workload.momentum}
        return search(start | contender.options, contender.knobs, loss_of)

    def validate(self, label: str, options: Options, steps: int) -> Scores:
        return self._scores(label, options, steps, TUNING_SEED, "validation")

    def test(self, name: str, options: Options, steps: int, seed: int) -> Scores:
        return self._scores(f"{name}/{steps}/{seed}", options, steps, seed, "test")

    def _scores(self, label: str, options: Options, steps: int, seed: int, split: Split) -> Scores:
        trial = f"{self.model}/{label}"
        if self.folder and trial not in machine.load(self.results):
            machine.add(self.results, trial, self._train(options, steps, seed, split))
        return machine.load(self.results)[trial]

    def _train(self, options: Options, steps: int, seed: int, split: Split) -> Scores:
        trial = self.folder, self.model, options, steps, seed, split
        try:
            scores = run_ranks(REPLICAS, train_and_score, *trial, deadline_s=_DEADLINE_S)[0]
        except gsbp_ray.NonFiniteError:
            return {}
        return scores if math.isfinite(scores["loss"]) else {}


def tuned(model: str, name: str, folder: Path | None = None) -> Options:
    """The best settings of a contender in the race."""
    if name in VARIANTS:
        base, changes = VARIANTS[name]
        return tuned(model, base, folder) | changes
    return Trials("race_tuning", model, folder).tune(name, RACING[name], WORKLOADS[model].steps)
