"""Writes the tables of docs/benchmarks.md, and its picture, from the saved results.

python -m benchmarks.report
"""

import re
import sys
from pathlib import Path

from benchmarks import (
    accuracy_tables,
    arguments,
    chat,
    chat_step,
    cost_tables,
    different_data,
    language_tables,
    machine,
    round_costs,
    script_job,
    site_tables,
    speed_tables,
)
from benchmarks.machine import Results, Rows
from benchmarks.race import tables as race_tables

DOCS = Path(__file__).parents[1] / "docs"
# By the marker in the page: what makes the table, and from which results.
TABLES = {
    "race": (race_tables.arrivals, "race"),
    "race_steps": (race_tables.steps, "race_steps"),
    "race_settings": (race_tables.settings, "race_tuning"),
    "race_long": (race_tables.long_run, "race"),
    "race_others": (race_tables.other_methods, "race_others"),
    "language": (language_tables.language, "language"),
    "pairs": (language_tables.pairs, "language"),
    "sweep": (language_tables.sweep, "language"),
    "trainers": (language_tables.trainers, "trainers"),
    "language_jobs": (language_tables.jobs, "language_jobs"),
    "chat": (chat.table, "chat"),
    "chat_step": (chat_step.table, "chat_step"),
    "script_job": (script_job.table, "script_job"),
    "images": (accuracy_tables.accuracy, "images"),
    "different_data": (different_data.table, "different_data"),
    "elastic": (accuracy_tables.elastic, "elastic"),
    "round_costs": (round_costs.table, "round_costs"),
    "site_step": (site_tables.step, "sites"),
    "site_runs": (site_tables.runs, "sites"),
    "hub_load": (site_tables.hub_load, "hub_load"),
    "startup": (cost_tables.startup, "startup"),
    "step": (speed_tables.step, "step"),
    "wire": (speed_tables.wire, "step"),
    "replicas": (speed_tables.replicas, "replicas"),
    "projection": (speed_tables.projection, "projection"),
    "accuracy": (accuracy_tables.accuracy, "accuracy"),
    "restraint": (accuracy_tables.accuracy, "restraint"),
    "ratios": (accuracy_tables.accuracy, "ratios"),
    "models": (accuracy_tables.models, "models"),
    "detection": (accuracy_tables.detection, "detection"),
    "codec": (cost_tables.codec, "codec-cpu"),
    "memory": (cost_tables.memory, "memory"),
    "loading": (cost_tables.loading, "loading"),
    "scale": (cost_tables.scale, "scale"),
}
# Until these have run, the page says so in their place.
GPU_TABLES = {
    "gpu_codec": (cost_tables.gpu_codec, "gpu"),
    "gpu_training": (cost_tables.gpu_training, "gpu"),
}


def measured(suite: str) -> tuple[Results, str]:
    """The results, and the processor that gave them."""
    results = machine.load(suite)
    return results, results.pop("machine")["processor"]


def with_table(page: str, marker: str, table: Rows, footer: str = "") -> str:
    block = f"<!-- {marker} -->\n{machine.as_markdown(table)}{footer}<!-- end -->"
    return re.sub(rf"<!-- {marker} -->.*?<!-- end -->", block, page, flags=re.DOTALL)


def with_all_tables(page: str) -> str:
    page = with_table(page, "break_even", speed_tables.break_even())
    for marker, (table, suite) in (TABLES | (GPU_TABLES if machine.load("gpu") else {})).items():
        try:
            results, processor = measured(suite)
            page = with_table(page, marker, table(results), f"\nOn {processor}.\n")
        except LookupError:
            sys.exit(f"results/{suite}.json is missing or unfinished: run its benchmark first.")
    return page


def main(check: bool) -> None:
    path = DOCS / "benchmarks.md"
    page = with_all_tables(path.read_text())
    if check:
        if page != path.read_text():
            sys.exit(f"{path.name} differs from the results: run python -m benchmarks.report")
        return
    path.write_text(page)
    race_tables.plot().savefig(DOCS / "images" / "race.png", dpi=110)


if __name__ == "__main__":
    parser = arguments.parser(__doc__)
    parser.add_argument("--check", action="store_true", help="only fail if a table is out of date")
    main(parser.parse_args().check)
