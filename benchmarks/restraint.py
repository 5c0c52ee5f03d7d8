"""What gsbp's restraint gains with 16 workers, on CIFAR-10's test split.

python -m benchmarks.restraint PATH/TO/cifar10-jpeg [TRIAL...]
"""

from typing import Any

from benchmarks import arguments
from benchmarks.trials import cifar_recipe, run_missing, with_16_workers

SEED = 2
TRIALS: dict[str, dict[str, Any]] = {
    "dense": {"method": "dense"},
    "gsbp": {},
    "gsbp, no restraint": {"options": {"restraint": False}},
}


def main(data: str, *chosen: str) -> None:
    recipe = with_16_workers(cifar_recipe(data)).changed("training", seed=SEED, precision="fp32")
    specs = {
        f"16 workers/{label}/{SEED}": recipe.changed("compression", **TRIALS[label])
        for label in chosen or TRIALS
    }
    run_missing("restraint", specs)


if __name__ == "__main__":
    main(*arguments.data_and_names(__doc__, TRIALS))
