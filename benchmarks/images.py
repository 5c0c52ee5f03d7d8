"""Accuracy on CIFAR-10's test split in short runs, against dense, with paired seeds.

    python -m benchmarks.images PATH/TO/cifar10-jpeg [PATTERN...]

A pattern, such as "4 workers/*/1", picks trials by setting/method/seed. The pretrained ResNet-18
is timm/resnet18.a1_in1k from huggingface.co: put its model.safetensors beside the data, as
resnet18.safetensors.
"""

from pathlib import Path

from benchmarks import arguments
from benchmarks.accuracy import SEEDS
from benchmarks.trials import cifar_recipe, run_missing, with_16_workers, without_shared_momentum
from gsbp_ray.spec.job import JobSpec


def settings(data: str) -> dict[str, dict[str, JobSpec]]:
    """Each recipe, and what is compared on it."""

    def paired(spec: JobSpec) -> dict[str, JobSpec]:
        dense, lr = spec.changed("compression", method="dense"), spec.optimizer.lr or 0
        slower = dense.changed("optimizer", lr=lr / 2)
        return {"dense": dense, "dense at half the rate": slower, "gsbp": spec}

    recipe = cifar_recipe(data).changed("training", eval_every_steps=10**6, log_every_steps=100)
    weights = str(Path(data).with_name("resnet18.safetensors"))
    fine_tuning = (
        recipe.changed("model", name="resnet18", weights=weights, small_stem=False)
        .changed("optimizer", name="adamw", lr=0.002, weight_decay=0.05)
        .changed("training", max_steps=100)
        .changed("cluster", workers=2)
    )
    slow_link = recipe.changed("compression", ratio=300, delay=1)
    return {
        "4 workers": paired(recipe) | {"gsbp at 300x, delay 1": slow_link},
        "16 workers": paired(with_16_workers(recipe)),
        "fine-tuning": {
            "dense": fine_tuning.changed("compression", method="dense"),
            "gsbp": fine_tuning,
            "gsbp, no shared momentum": without_shared_momentum(fine_tuning),
        },
    }


def main(data: str, *patterns: str) -> None:
    specs = {
        f"{setting}/{label}/{seed}": spec.changed("training", seed=seed)
        for seed in SEEDS
        for setting, compared in settings(data).items()
        for label, spec in compared.items()
    }
    chosen = {name: specs[name] for name in arguments.matching(specs, patterns)}
    run_missing("images", chosen, shared_momentum=True)


if __name__ == "__main__":
    main(*arguments.data_and_names(__doc__))
