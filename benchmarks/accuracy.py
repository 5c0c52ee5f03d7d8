"""Accuracy on CIFAR-10's test split, against dense, of gsbp without shared momentum.

python -m benchmarks.accuracy PATH/TO/cifar10-jpeg [PATTERN...]

A pattern, such as "AdamW/*" or "*/gsbp/1", picks trials by setting/method/seed.
"""

from benchmarks import arguments
from benchmarks.rivals import best_rate, with_method
from benchmarks.trials import cifar_recipe, run_missing
from gsbp_ray.spec.job import JobSpec

SEEDS = (1, 2, 3)
CLOSEST_RIVALS = ("dgc", "powersgd", "local-sgd")


def with_16_workers(recipe: JobSpec) -> JobSpec:
    return recipe.changed("cluster", workers=16).changed("training", batch_size=8)


def settings(recipe: JobSpec) -> dict[str, dict[str, JobSpec]]:
    """Each recipe, and what is compared on it."""

    def paired(spec: JobSpec) -> dict[str, JobSpec]:
        return {"dense": spec.changed("compression", method="dense"), "gsbp": spec}

    def without(spec: JobSpec, *parts: str) -> dict[str, JobSpec]:
        return {f"gsbp, no {p}": spec.changed("compression", options={p: False}) for p in parts}

    long = recipe.changed("training", epochs=16)
    rivals = {method: with_method(long, method, best_rate(method)) for method in CLOSEST_RIVALS}
    ratios = {f"gsbp at {r}x": recipe.changed("compression", ratio=r) for r in (30, 300, 1000)}
    return {
        "16 epochs": paired(long) | rivals,
        "AdamW": paired(recipe.changed("optimizer", name="adamw", lr=0.005, weight_decay=0.05)),
        "16 workers": paired(with_16_workers(recipe)),
        "4 epochs": paired(recipe) | ratios | without(recipe, "prior", "likelihood"),
    }


def main(data: str, *patterns: str) -> None:
    specs = {
        f"{setting}/{label}/{seed}": spec.changed("training", seed=seed)
        for seed in SEEDS
        for setting, compared in settings(cifar_recipe(data)).items()
        for label, spec in compared.items()
    }
    chosen = arguments.matching(specs, patterns)
    run_missing("accuracy", {name: specs[name] for name in chosen})


if __name__ == "__main__":
    main(*arguments.data_and_names(__doc__))
