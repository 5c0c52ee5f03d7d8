"""Whole runs with the tuned settings, scored on test data. Given the data, missing ones run."""

from pathlib import Path
from statistics import mean

from benchmarks import saved
from benchmarks.race.contenders import AUTO, RACES
from benchmarks.race.tuning import Runs, tuned
from benchmarks.timing import ALONE, Stretch
from gsbp_ray.spec.decisions import RoundPlan

LENGTH_FACTOR, MOST_CHANGES = 1.5, 3

Curve = dict[int, float]  # the mean final score, by the length of the run


def score(model: str, name: str, steps: int, link: str | None, folder: Path | None) -> float:
    """The mean over the seeds. `auto` replays what it decided on the link."""
    race, options = RACES[model], tuned(model, name)
    if name == AUTO:
        decisions = saved.load("race_steps")[f"{model}/{link}"][name]["decisions"]
        chosen = (f"{RoundPlan.of(d)} from {d['step']}" for d in decisions[1:])
        options, name = options | {"decisions": decisions}, f"{name}: {'; '.join(chosen)}"
    runs = Runs("race", model, race.workload, folder)
    return mean(runs.test(name, options, steps, seed)[race.workload.score] for seed in race.seeds)


def target(model: str, folder: Path | None = None) -> float:
    """Dense's final score."""
    return score(model, "dense", RACES[model].workload.steps, None, folder)


def curve(model: str, name: str, link: str, folder: Path | None = None) -> Curve:
    """The rate falls to zero over a run, so each length is a run of its own.

    They get shorter while they reach the target, or else longer until they do.
    """
    scores: Curve = {}
    goal = target(model, folder)

    def reaches(changes: int) -> bool:
        steps = round(RACES[model].workload.steps * LENGTH_FACTOR**changes)
        scores[steps] = score(model, name, steps, link, folder)
        return _shortfall(model, scores[steps], goal) <= 0

    at_first = reaches(0)
    for changes in range(1, MOST_CHANGES + 1):
        if reaches(-changes if at_first else changes) != at_first:
            break
    return dict(sorted(scores.items()))


def steps_to_target(model: str, name: str, link: str) -> float | None:
    """Between the two lengths around the target, on a logarithmic scale. None if unreached."""
    goal = target(model)
    points = [(n, _shortfall(model, own, goal)) for n, own in curve(model, name, link).items()]
    first = next((index for index, (_, short) in enumerate(points) if short <= 0), None)
    if not first:
        return None if first is None else points[0][0]
    (fewer, before), (more, after) = points[first - 1 : first + 1]
    return fewer * (more / fewer) ** (before / (before - after))


def seconds_for(model: str, name: str, link: str, steps: float) -> float:
    """The opening as it was timed, and the other steps at the mean pace of the stretches."""
    timed = saved.load("race_steps")[f"{model}/{link}"][name]
    opening, stretches = Stretch(*timed["opening"]), [Stretch(*s) for s in timed["stretches"]]
    step_ms = sum(s.steps * s.ms for s in stretches) / sum(s.steps for s in stretches)
    return (opening.steps * opening.ms + (steps - opening.steps) * step_ms) / 1000


def limit_s(model: str, link: str) -> float:
    """Dense's steps at the pace of no exchange."""
    return seconds_for(model, ALONE, link, RACES[model].workload.steps)


def _shortfall(model: str, score: float, goal: float) -> float:
    return score - goal if RACES[model].workload.score == "loss" else goal - score
