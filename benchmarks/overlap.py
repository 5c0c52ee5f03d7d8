"""The step with `ratio="auto"` over one with no exchange, between two hosts. Needs root.

    python -m benchmarks.overlap [PATTERN...]

A pattern, such as "resnet18/*", picks trials by model/link.
"""

import json
from itertools import product

from benchmarks import arguments, machine
from harness.hosts import run_on, two_hosts

MODELS = ("resnet18", "resnet50", "transformer")
# The rate, the token bucket's burst in KB, and the round trip in seconds.
LINKS = {
    "1 Gbit": ("1gbit", 128, 0),
    "100 Mbit": ("100mbit", 32, 0),
    "100 Mbit, 50 ms": ("100mbit", 32, 0.05),
}


def main(*patterns: str) -> None:
    trials = {f"{model}/{link}": (model, *LINKS[link]) for model, link in product(MODELS, LINKS)}
    for name in arguments.matching(trials, patterns):
        if machine.lacks("overlap", name):
            model, rate, burst_kb, round_trip_s = trials[name]
            with two_hosts(round_trip_s) as hosts:
                worker = "benchmarks.overlap_worker", model, rate, str(burst_kb)
                output = run_on(hosts, 1, "-m", *worker)
            machine.add("overlap", name, json.loads(output.splitlines()[-1]))


if __name__ == "__main__":
    parser = arguments.parser(__doc__)
    parser.add_argument("patterns", nargs="*")
    main(*parser.parse_args().patterns)
