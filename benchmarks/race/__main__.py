"""Time to dense's final quality, for a transformer and a ResNet on four links. Needs root.

    python -m benchmarks.race FOLDER [PART...]

FOLDER holds python-docs.txt and cifar10-jpeg. The parts are transformer, resnet, long and others.
"""

from pathlib import Path

from benchmarks import arguments, machine
from benchmarks.race import finals, others
from benchmarks.race.contenders import OTHERS, RACING, VARIANTS
from benchmarks.race.timing import time_steps
from benchmarks.race.tuning import tuned
from benchmarks.race.workloads import WORKLOADS, decoded_images
from benchmarks.step import LINKS

PARTS = (*WORKLOADS, "long", "others")


def race(folder: Path, model: str) -> None:
    for name in RACING:
        tuned(model, name, folder)
    time_steps(folder, model)
    for name in RACING | VARIANTS:
        for link in LINKS:
            finals.curve(model, name, link, folder)


def main(data: str, *chosen: str) -> None:
    folder, parts = Path(data), chosen or PARTS
    if {"resnet", "others"} & set(parts):
        decoded_images(folder)
    for model in WORKLOADS:
        if model in parts:
            race(folder, model)
    machine.share_cores_calmly()
    for name in finals.IN_LONG_RUN if "long" in parts else ():
        tuned(finals.LONG_MODEL, name, folder)
        finals.long_run(name, folder)
    for name in OTHERS if "others" in parts else ():
        others.compare(name, folder)


if __name__ == "__main__":
    main(*arguments.data_and_names(__doc__, PARTS))
