"""A plain script's step with `gsbp`, over one with no exchange, between two hosts. Needs root.

    python -m benchmarks.step [PATTERN...]

A pattern, such as "1 Gbit/*", picks trials by link/model.
"""

import json

from benchmarks import arguments, machine
from harness.hosts import run_on, two_hosts

MODELS = ("resnet18", "resnet34", "alexnet", "transformer")
FAST_LINK = "1 Gbit"  # here the ratio is the default, and on the others `auto`
# The rate, the token bucket's burst in KB, and the round trip in seconds.
LINKS = {
    FAST_LINK: ("1gbit", 128, 0),
    "100 Mbit": ("100mbit", 32, 0),
    "100 Mbit, 50 ms": ("100mbit", 32, 0.05),
    "100 Mbit, 150 ms": ("100mbit", 32, 0.15),
}


def main(*patterns: str) -> None:
    chosen = arguments.matching([f"{link}/{m}" for link in LINKS for m in MODELS], patterns)
    for link, (rate, burst_kb, round_trip_s) in LINKS.items():
        names = {f"{link}/{model}": model for model in MODELS}
        if models := [
            m for name, m in names.items() if name in chosen and machine.lacks("step", name)
        ]:
            settings = json.dumps({} if link == FAST_LINK else {"ratio": "auto"})
            with two_hosts(round_trip_s) as hosts:
                worker = "benchmarks.step_worker", rate, str(burst_kb), settings, *models
                output = run_on(hosts, 1, "-m", *worker)
            for model, results in json.loads(output.splitlines()[-1]).items():
                machine.add("step", f"{link}/{model}", results)


if __name__ == "__main__":
    parser = arguments.parser(__doc__)
    parser.add_argument("patterns", nargs="*")
    main(*parser.parse_args().patterns)
