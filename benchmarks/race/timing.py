"""Times each contender's step between two hosts, on each link."""

import json
from pathlib import Path

from benchmarks import machine
from benchmarks.race.contenders import RACING, VARIANTS
from benchmarks.race.tuning import tuned
from benchmarks.step import LINKS
from harness.hosts import run_on, two_hosts

ALONE = "no exchange"


def time_steps(folder: Path, model: str) -> None:
    contenders = {name: tuned(model, name) for name in RACING | VARIANTS}
    contenders[ALONE] = contenders["dense"] | {"method": "none"}
    for link, (rate, burst_kb, round_trip_s) in LINKS.items():
        if machine.lacks("race_steps", name := f"{model}/{link}"):
            arguments = str(folder), model, json.dumps(contenders), rate, str(burst_kb)
            with two_hosts(round_trip_s) as hosts:
                output = run_on(hosts, 1, "-m", "benchmarks.race.timing_worker", *arguments)
            machine.add("race_steps", name, json.loads(output.splitlines()[-1]))
