"""What a ratio, a period and a delay cost: the figures that `auto` chooses by.

A longer run of the default plan turns a loss into a number of steps.
"""

from functools import partial
from pathlib import Path

from benchmarks.race.tuning import TUNING_SEED, Runs, tuned
from benchmarks.saved import Results, Rows
from benchmarks.workloads.text import Text
from gsbp_ray.compression.rounds.auto import steps_needed
from gsbp_ray.spec.decisions import RoundPlan

LONGER = 1.5
DEFAULT = RoundPlan(100)
PLANS = [
    *(RoundPlan(ratio) for ratio in (30, 100, 300, 1000)),
    *(RoundPlan(100, every) for every in (3, 6)),
    *(RoundPlan(100, 4, delay) for delay in (1, 2, 4)),
    RoundPlan(100, 6, 6),
]


def validation_loss(plan: RoundPlan, length: float, folder: Path) -> float:
    runs = Runs("plans", "transformer", Text, folder)
    options = tuned("transformer", "gsbp") | plan._asdict()
    return runs.train(options, round(length * Text.steps), TUNING_SEED, "validation")["loss"]


TRIALS = {str(plan): partial(validation_loss, plan, 1) for plan in PLANS}
TRIALS["longer"] = partial(validation_loss, DEFAULT, LONGER)


def table(losses: Results) -> Rows:
    yield ["Plan", "Loss", "Steps needed", "As `auto` reckons"]
    usual = losses[str(DEFAULT)]
    for plan in PLANS:
        measured = LONGER ** ((losses[str(plan)] - usual) / (usual - losses["longer"]))
        reckoned = steps_needed(plan) / steps_needed(DEFAULT)
        yield [str(plan), f"{losses[str(plan)]:.3f}", f"{measured:.2f}", f"{reckoned:.2f}"]
