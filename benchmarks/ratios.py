"""gsbp at 1000x on CIFAR-10: three recipes on validation data, and then the best on test data.

python -m benchmarks.ratios PATH/TO/cifar10-jpeg
"""

from benchmarks import arguments, machine
from benchmarks.trials import cifar_recipe, run_missing

RATIO, SEEDS = 1000, (1,)
RECIPES = ({"lr": 0.2, "momentum": 0.9}, {"lr": 0.1, "momentum": 0.9}, {"lr": 0.4, "momentum": 0.8})


def label(recipe: dict[str, float]) -> str:
    return f"gsbp at {RATIO}x, rate {recipe['lr']}, momentum {recipe['momentum']}"


def main(data: str) -> None:
    usual = cifar_recipe(data).changed("training", eval_every_steps=10**6, log_every_steps=100)
    compressed = usual.changed("compression", ratio=RATIO)
    tried = {label(recipe): compressed.changed("optimizer", **recipe) for recipe in RECIPES}
    on_validation = {
        f"validation/{name}/0": spec.changed("data", validation_fraction=0.1)
        for name, spec in tried.items()
    }
    run_missing("ratios", on_validation, shared_momentum=True)

    results = machine.load("ratios")
    best = max(tried, key=lambda name: results[f"validation/{name}/0"][-1]["accuracy"])
    compared = {"dense": usual.changed("compression", method="dense"), best: tried[best]}
    on_test = {
        f"test/{name}/{seed}": spec.changed("training", seed=seed)
        for seed in SEEDS
        for name, spec in compared.items()
    }
    run_missing("ratios", on_test, shared_momentum=True)


if __name__ == "__main__":
    main(arguments.data_path(__doc__))
