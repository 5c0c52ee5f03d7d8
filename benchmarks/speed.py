"""Step time against torch's own DDP and hooks, between two hosts on a shaped link. Needs root.

    python -m benchmarks.speed

It keeps each model's results as they come; delete results/speed.json to measure afresh.
"""

import json
from itertools import product

from benchmarks import arguments, machine
from harness.hosts import run_on, two_hosts

IMAGE_SIZES = {"resnet18": 32, "resnet50": 32, "alexnet": 64}
# The rounds on each link. bf16 autocast shortens the compute, and leaves the bytes as they are.
ROUNDS = {
    "fp32": {"100mbit": 2, "1gbit": 25, "10gbit": 5, "unshaped": 7},
    "bf16": {"1gbit": 9},
}


def main() -> None:
    for (precision, rounds), (model, size) in product(ROUNDS.items(), IMAGE_SIZES.items()):
        if machine.lacks("speed", name := f"{model}/{precision}"):
            worker = "benchmarks.speed_worker", model, str(size), precision, json.dumps(rounds)
            with two_hosts() as hosts:
                output = run_on(hosts, 1, "-m", *worker)
            machine.add("speed", name, json.loads(output.splitlines()[-1]))


if __name__ == "__main__":
    arguments.parser(__doc__).parse_args()
    main()
