"""Whole runs with the tuned settings, scored on test data. Given the data, missing ones run."""

import math
from pathlib import Path
from statistics import mean

from benchmarks import machine
from benchmarks.race.contenders import SECOND_TRIES, Options
from benchmarks.race.tuning import Trials, tuned
from benchmarks.race.workloads import WORKLOADS
from gsbp_ray.spec.decisions import RoundPlan

SEEDS, LENGTH_FACTOR, MOST_CHANGES = (1, 2), 1.5, 3
LONG_MODEL, LONG_FACTOR, LONG_SEED = "transformer", 5, 1
IN_LONG_RUN = "dense", "DiLoCo", "SparseLoCo", "gsbp"

Curve = dict[int, float]  # the mean final score, by the length of the run


def runs_of(
    model: str, name: str, steps: int, link: str | None = None, folder: Path | None = None
) -> list[dict[str, float]]:
    """One for each seed. `auto` replays what it decided on the link."""
    options = tuned(model, name)
    if options.get("ratio") == "auto":
        decisions = machine.load("race_steps")[f"{model}/{link}"][name]["decisions"]
        chosen = (f"{RoundPlan.of(d)} from {d['step']}" for d in decisions[1:])
        options, name = options | {"decisions": decisions}, f"{name}: {'; '.join(chosen)}"
    return [Trials("race", model, folder).test(name, options, steps, seed) for seed in SEEDS]


def target(model: str, folder: Path | None = None) -> float:
    """Dense's final score."""
    return _mean_score(model, runs_of(model, "dense", WORKLOADS[model].steps, folder=folder))


def curve(model: str, name: str, link: str | None = None, folder: Path | None = None) -> Curve:
    """The rate falls to zero over a run, so each length is a run of its own.

    They get shorter while they reach the target, or else longer until they do.
    """
    scores: Curve = {}
    goal = target(model, folder)

    def reaches(changes: int) -> bool:
        steps = round(WORKLOADS[model].steps * LENGTH_FACTOR**changes)
        scores[steps] = _mean_score(model, runs_of(model, name, steps, link, folder))
        return _shortfall(model, scores[steps], goal) <= 0

    at_first = reaches(0)
    for changes in range(1, MOST_CHANGES + 1):
        if reaches(-changes if at_first else changes) != at_first:
            break
    return dict(sorted(scores.items()))


def steps_to_target(model: str, scores: Curve, goal: float) -> float | None:
    """Between the two lengths around the goal, on a logarithmic scale. None if none reaches it."""
    points = [(steps, _shortfall(model, score, goal)) for steps, score in scores.items()]
    first = next((index for index, (_, short) in enumerate(points) if short <= 0), None)
    if not first:
        return None if first is None else points[0][0]
    (fewer, before), (more, after) = points[first - 1 : first + 1]
    return fewer * (more / fewer) ** (before / (before - after))


def long_run(name: str, folder: Path | None = None) -> tuple[Options, dict[str, float]]:
    """Its settings and its scores. Of two tries, it is the better one on validation data."""
    first, steps = tuned(LONG_MODEL, name), LONG_FACTOR * WORKLOADS[LONG_MODEL].steps
    settings = [first, first | SECOND_TRIES[name]] if name in SECOND_TRIES else [first]
    trials = Trials("race", LONG_MODEL, folder)
    tries = [
        (options, trials.test(f"{name}, try {number}", options, steps, LONG_SEED))
        for number, options in enumerate(settings, 1)
    ]
    return min(tries, key=lambda run: run[1].get("validation_loss", math.inf))


def _mean_score(model: str, runs: list[dict[str, float]]) -> float:
    return mean(run[WORKLOADS[model].score] for run in runs)


def _shortfall(model: str, score: float, goal: float) -> float:
    return score - goal if WORKLOADS[model].score == "loss" else goal - score
