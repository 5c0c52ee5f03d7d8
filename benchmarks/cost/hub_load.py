"""What a run costs a hub, by the size of the model and the number of sites."""

from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.saved import Results, Rows
from harness.hub_load import measure_hub

RUNS = (10**7, 2), (10**8, 2), (10**9, 2), (10**7, 8), (10**8, 8), (10**9, 8), (10**8, 32)


def measure(parameters: int, sites: int, _: Path) -> dict[str, Any]:
    return measure_hub(parameters, sites, rounds=20 if parameters < 10**9 else 8)


TRIALS = {f"{size}/{sites}": partial(measure, size, sites) for size, sites in RUNS}


def table(results: Results) -> Rows:
    yield ["Sites", "Parameters", "A round", "Its bytes, each way", "Peak, bytes a parameter"]
    for size, sites in RUNS:
        trial = results[f"{size}/{sites}"]
        yield [
            str(sites),
            f"{size // 10**6:,} M",
            f"{1000 * trial['wall_s']:,.0f} ms",
            f"{trial['bytes'] / 1e6:,.1f} MB",
            f"{trial['added_bytes'] / size:.1f}",
        ]
