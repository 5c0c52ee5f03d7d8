"""A plain script's step with `gsbp`, over one with no exchange, between two hosts. Needs root.

    python -m benchmarks.step [PATTERN...]

A pattern, such as "1 Gbit/*", picks trials by link/model.
"""

import json
from typing import Any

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


def measure(link: str, models: list[str]) -> dict[str, Any]:
    rate, burst_kb, round_trip_s = LINKS[link]
    settings = json.dumps({} if link == FAST_LINK else {"ratio": "auto"})
    with two_hosts(round_trip_s) as hosts:
        output = run_on(
            hosts, 1, "-m", "benchmarks.step_worker", rate, str(burst_kb), settings, *models
        )
    return json.loads(output.splitlines()[-1])


def check() -> None:
    for model, results in measure(FAST_LINK, ["resnet18", "transformer"]).items():
        low, middle, high = sorted(run["ms"] / run["none_ms"] for run in results["runs"])
        print(f"{model}: {middle:.2f} times a step with no exchange ({low:.2f} to {high:.2f})")


def main(*patterns: str) -> None:
    chosen = arguments.matching([f"{link}/{m}" for link in LINKS for m in MODELS], patterns)
    for link in LINKS:
        names = {f"{link}/{model}": model for model in MODELS}
        if models := [
            m for name, m in names.items() if name in chosen and machine.lacks("step", name)
        ]:
            for model, results in measure(link, models).items():
                machine.add("step", f"{link}/{model}", results)


if __name__ == "__main__":
    parser = arguments.parser(__doc__)
    parser.add_argument("patterns", nargs="*")
    parser.add_argument(
        "--check", action="store_true", help="print two models' figures, and save nothing"
    )
    given = parser.parse_args()
    check() if given.check else main(*given.patterns)
