"""Time to dense training's final quality, for each method on each link. Needs root."""

from functools import partial
from pathlib import Path

from benchmarks import command, saved
from benchmarks.race import finals
from benchmarks.race.contenders import RACES
from benchmarks.race.tuning import tuned
from benchmarks.timing import ALONE, time_methods


def tune(model: str, folder: Path) -> None:
    for name in RACES[model].entrants:
        tuned(model, name, folder)


def time_steps(model: str, folder: Path) -> None:
    race = RACES[model]
    methods = {name: tuned(model, name, folder) for name in race.entrants}
    methods[ALONE] = methods["dense"] | {"method": "none"}
    workload, replicas = partial(race.workload, folder), race.workload.replicas
    for link in race.links:
        if (trial := f"{model}/{link}") not in saved.load("race_steps"):
            timed = time_methods(workload, methods, link, race.turns, replicas)
            saved.add("race_steps", trial, timed)


def run_finals(model: str, folder: Path) -> None:
    time_steps(model, folder)  # `auto` replays what it chose there
    for name in RACES[model].entrants:
        for link in RACES[model].links:
            finals.curve(model, name, link, folder)


if __name__ == "__main__":
    phases = {"tuning": tune, "timing": time_steps, "finals": run_finals}
    parts = {f"{m}/{name}": partial(phase, m) for m in RACES for name, phase in phases.items()}
    folder, chosen = command.choose(__doc__, parts)
    for part in chosen:
        parts[part](folder)
