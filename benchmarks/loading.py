"""What loading costs a resnet-mini step on CIFAR-10, and how memory grows with the images.

python -m benchmarks.loading PATH/TO/cifar10-jpeg
"""

import os
import statistics
import tempfile
from pathlib import Path

import psutil
import torch

from benchmarks import arguments, machine
from gsbp_ray.collective.torch_transport import TorchTransport
from gsbp_ray.runs.folder import RunFolder
from gsbp_ray.training.loop import Trainer
from harness.local_run import create_run, run_locally
from harness.ranks import run_ranks


def loading_share(storage: str, data: str, augment: list[str]) -> float:
    """In the second epoch. One worker waits for no other, so its step is the shortest."""
    folder = run_locally(
        storage,
        data={"name": "image_folder", "path": data, "augment": augment},
        training={"epochs": 2, "precision": "auto"},
        cluster={"workers": 1},
    )
    later = [metric for metric in folder.metrics.read() if metric.epoch > 1]
    return round(statistics.median(metric.data_ms / metric.step_ms for metric in later), 4)


def _train_an_epoch(rank: int, folder: RunFolder) -> int:
    Trainer(folder.read_run(), folder, TorchTransport(), torch.device("cpu"), 0).train()
    return psutil.Process().memory_info().rss


def resident_mb(storage: str, data: str, per_class: int, size: int, steps: int | None) -> int:
    subset = Path(storage, f"images-{per_class}-{size}")
    for source in Path(data, "train").iterdir():
        (subset / source.name).mkdir(parents=True)
        for image in sorted(source.iterdir())[:per_class]:
            (subset / source.name / image.name).symlink_to(image.absolute())
    streams = {"augment": ["resized_crop"], "validation_fraction": 0.002} if steps else {}
    folder = create_run(
        storage,
        data={"name": "image_folder", "path": str(subset), "image_size": size, **streams},
        training={"epochs": 1, "max_steps": steps},
        cluster={"workers": 1},
    )
    return run_ranks(1, _train_an_epoch, folder)[0] // 10**6


def main(data: str) -> None:
    with tempfile.TemporaryDirectory() as storage:
        os.environ["GSBP_CACHE"] = storage
        shares = {
            " and ".join(augment): loading_share(storage, data, augment)
            for augment in (["flip"], ["crop", "flip"])
        }
        memory = {
            name: {
                10 * count: resident_mb(storage, data, count, size, steps) for count in (500, 5000)
            }
            for name, size, steps in [("kept, 32 px", 32, None), ("streamed, 128 px", 128, 100)]
        }
    machine.save("loading", {"share_of_a_step": shares, "resident_mb": memory}, torch.device("cpu"))


if __name__ == "__main__":
    main(arguments.data_path(__doc__))
