"""The product's other methods on the ResNet, compared by their accuracy alone."""

from pathlib import Path

from benchmarks.race.contenders import OTHERS, Options
from benchmarks.race.finals import SEEDS
from benchmarks.race.tuning import Trials
from benchmarks.race.workloads import WORKLOADS

MODEL = "resnet"
STEPS = WORKLOADS[MODEL].steps


def compare(name: str, folder: Path | None = None) -> tuple[Options, list[dict[str, float]]]:
    """Its tuned settings, and each seed's test scores. Given the data, missing trials run."""
    trials = Trials("race_others", MODEL, folder)
    options = trials.tune(name, OTHERS[name], STEPS)
    return options, [trials.test(name, options, STEPS, seed) for seed in SEEDS]
