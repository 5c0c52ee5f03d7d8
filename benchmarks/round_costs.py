"""What a ratio, a period and a delay cost in quality: the tables that `auto` chooses by.

    python -m benchmarks.round_costs FOLDER

FOLDER holds python-docs.txt. The race's transformer trains with each plan, and is scored on
validation data. A longer run of the default plan turns a loss into a number of steps.
"""

from pathlib import Path

from benchmarks import arguments
from benchmarks.machine import Results, Rows
from benchmarks.race.tuning import Trials, tuned
from benchmarks.race.workloads import WORKLOADS
from gsbp_ray.compression.sync.auto import steps_needed
from gsbp_ray.spec.decisions import RoundPlan

MODEL, LONGER = "transformer", 1.5
DEFAULT = RoundPlan(100)
PLANS = [
    *(RoundPlan(ratio) for ratio in (30, 100, 300, 1000)),
    *(RoundPlan(ratio, every) for ratio, every in [(100, 3), (100, 6), (300, 20)]),
    *(RoundPlan(100, 4, delay) for delay in (1, 2, 4)),
    RoundPlan(100, 6, 6),
    RoundPlan(200, 12, 4),
    *(RoundPlan(50, 3, delay) for delay in (1, 3)),
]


def loss_of(plan: RoundPlan, length: float = 1, folder: Path | None = None) -> float:
    """Given the data, a missing trial runs."""
    steps, options = round(length * WORKLOADS[MODEL].steps), tuned(MODEL, "gsbp") | plan._asdict()
    return Trials("round_costs", MODEL, folder).validate(f"{plan}/{steps}", options, steps)["loss"]


def table(_: Results) -> Rows:
    yield ["Plan", "Loss", "Steps needed", "As `auto` reckons"]
    usual, gain = loss_of(DEFAULT), loss_of(DEFAULT) - loss_of(DEFAULT, LONGER)
    for plan in PLANS:
        measured = LONGER ** ((loss_of(plan) - usual) / gain)
        reckoned = steps_needed(plan) / steps_needed(DEFAULT)
        yield [str(plan), f"{loss_of(plan):.3f}", f"{measured:.2f}", f"{reckoned:.2f}"]


def main(folder: str) -> None:
    loss_of(DEFAULT, LONGER, Path(folder))
    for plan in PLANS:
        loss_of(plan, folder=Path(folder))


if __name__ == "__main__":
    main(arguments.data_path(__doc__))
