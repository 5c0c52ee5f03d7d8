"""Accuracy on CIFAR-10's test split, against dense, of gsbp without shared momentum.

python -m benchmarks.accuracy PATH/TO/cifar10-jpeg [PATTERN...]

A pattern, such as "AdamW/*" or "*/gsbp/1", picks trials by setting/method/seed.
"""

from benchmarks import arguments
from benchmarks.trials import cifar_recipe, run_missing
from gsbp_ray.spec.job import JobSpec

SEEDS = (1, 2, 3)


def settings(recipe: JobSpec) -> dict[str, dict[str, JobSpec]]:
    """Each recipe, and what is compared on it."""

    def paired(spec: JobSpec) -> dict[str, JobSpec]:
        return {"dense": spec.changed("compression", method="dense"), "gsbp": spec}

    def without(spec: JobSpec, *parts: str) -> dict[str, JobSpec]:
        return {f"gsbp, no {p}": spec.changed("compression", options={p: False}) for p in parts}

    return {
        "16 epochs": paired(recipe.changed("training", epochs=16)),
        "AdamW": paired(recipe.changed("optimizer", name="adamw", lr=0.005, weight_decay=0.05)),
        "4 epochs": paired(recipe) | without(recipe, "prior", "likelihood"),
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
