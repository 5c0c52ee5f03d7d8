"""The paper's four families on Fashion-MNIST, dense against gsbp at 100x, on one seed.

python -m benchmarks.models PATH/TO/fashion-mnist [MODEL...]
"""

from typing import NamedTuple

from benchmarks import arguments
from benchmarks.trials import run_missing, without_shared_momentum
from gsbp_ray.spec.job import JobSpec


class Pair(NamedTuple):
    model: str
    size: int
    lr: float
    steps: int
    shared_momentum: bool = False

    def trial(self, method: str) -> str:
        shares = ", shared momentum" * (self.shared_momentum and method == "gsbp")
        return f"{self.model}/{self.lr}/{self.steps}/{method}{shares}"

    def spec(self, data: str, method: str) -> JobSpec:
        length = {"max_steps": self.steps, "eval_every_steps": self.steps}
        source = {"name": "fashion_mnist", "path": data}
        spec = JobSpec(
            model={"name": self.model, "small_stem": False},
            data={**source, "image_size": self.size, "augment": ["flip"]},
            compression={"method": method},
            optimizer={"lr": self.lr},
            training={**length, "seed": 1, "precision": "auto"},
        )
        return spec if self.shared_momentum else without_shared_momentum(spec)


PAIRS = (
    Pair("resnet18", 32, 0.02, 937),
    Pair("resnet18", 32, 0.05, 937),
    Pair("mobilenet_v2", 32, 0.05, 1874),
    Pair("inception_v3", 75, 0.005, 400),
    Pair("inception_v3", 75, 0.02, 400),
    Pair("inception_v3", 75, 0.02, 400, shared_momentum=True),
    Pair("inception_v3", 75, 0.02, 900),
    Pair("alexnet", 64, 0.02, 700),
)


def main(data: str, *chosen: str) -> None:
    specs = {
        pair.trial(method): pair.spec(data, method)
        for pair in PAIRS
        for method in ("dense", "gsbp")
        if not chosen or pair.model in chosen
    }
    run_missing("models", specs, shared_momentum=True)


if __name__ == "__main__":
    main(*arguments.data_and_names(__doc__, sorted({pair.model for pair in PAIRS})))
