"""Every method of the product on the race's ResNet, each tuned as in the race."""

from functools import partial
from pathlib import Path
from statistics import mean

from benchmarks.race.contenders import Contender
from benchmarks.race.tables import spell_settings
from benchmarks.race.tuning import Runs
from benchmarks.saved import Results, Rows
from benchmarks.workloads.images import ImagesInFp32

SEEDS = 1, 2
_BF16 = {"precision": "bf16"}  # twice the rank, or twice the averages
# Some methods do best without momentum.
_ANY_MOMENTUM = {"momentum": (0, 0.6, 0.8, 0.9, 0.95)}
METHODS = {
    "dense": Contender({"method": "ddp"}, _ANY_MOMENTUM),
    "gsbp": Contender({"method": "gsbp"}, _ANY_MOMENTUM),
    "dgc": Contender({"method": "dgc"}, _ANY_MOMENTUM),
    "topk": Contender({"method": "topk"}, _ANY_MOMENTUM),
    # Rank 2 falls just short of 100x on the ResNet, and rank 1 would waste a third of the bytes.
    "powersgd": Contender({"method": "powersgd", "ratio": 95} | _BF16, _ANY_MOMENTUM),
    "local-sgd": Contender({"method": "local-sgd"} | _BF16, _ANY_MOMENTUM),
    "qsgd": Contender({"method": "qsgd"}, _ANY_MOMENTUM),
    "signsgd": Contender({"method": "signsgd"}, _ANY_MOMENTUM, 0.02),
    "randomk": Contender({"method": "randomk"}, _ANY_MOMENTUM, 0.05),
    "gsbp-plain": Contender({"method": "gsbp-plain"}, _ANY_MOMENTUM, 0.05),
}


def tune_and_test(name: str, folder: Path) -> Results:
    runs = Runs("method_runs", "resnet", ImagesInFp32, folder)
    options = runs.tune(name, METHODS[name])
    tests = [runs.test(name, options, ImagesInFp32.steps, seed) for seed in SEEDS]
    return {"options": options, "runs": tests}


TRIALS = {name: partial(tune_and_test, name) for name in METHODS}


def table(results: Results) -> Rows:
    percent = {name: [100 * run["accuracy"] for run in results[name]["runs"]] for name in METHODS}
    yield ["Method", "Settings", "Ratio", "Accuracy by seed, %", "Against dense, points"]
    for name in sorted(METHODS, key=lambda name: -mean(percent[name])):
        yield [
            f"`{name}`",
            spell_settings(results[name]["options"]),
            f"{results[name]['runs'][0].get('ratio', 1):.0f}x",
            ", ".join(f"{score:.1f}" for score in percent[name]),
            "" if name == "dense" else f"{mean(percent[name]) - mean(percent['dense']):+.1f}",
        ]
