"""Writes the tables of docs/benchmarks.md, and its picture, from the saved results."""

import re
import sys
from argparse import ArgumentParser
from functools import partial

from benchmarks import saved
from benchmarks.cost import codec, corpus, host, hub_load, memory, script_job, startup, worker_state
from benchmarks.gpu import tables as gpu
from benchmarks.quality import (
    all_bytes,
    chat,
    different_data,
    images,
    language,
    methods,
    plans,
    site_data,
    site_shards,
)
from benchmarks.race import picture
from benchmarks.race import tables as race
from benchmarks.race.contenders import RACES
from benchmarks.speed import churn, site_tables, step
from harness.service import REPOSITORY

PAGE, PICTURE = REPOSITORY / "docs/benchmarks.md", REPOSITORY / "docs/images/race.png"
SETTINGS = saved.FOLDER / "race_settings.md"
# By the marker in the page: what makes the table, and from which suite.
TABLES = {
    **{f"race_{model}": (partial(race.arrivals, model), "race_steps") for model in RACES},
    "images": (images.table, "images"),
    "language": (language.table, "language"),
    "chat": (chat.table, "chat"),
    "different_data": (different_data.table, "different_data"),
    "site_data": (site_data.table, "site_data"),
    "site_shards": (site_shards.table, "site_shards"),
    "all_bytes": (all_bytes.table, "all_bytes"),
    "plans": (plans.table, "plans"),
    "methods": (methods.table, "methods"),
    "step": (step.table, "step"),
    "step_variants": (step.variants, "step"),
    "step_chat": (step.of_chat, "step"),
    "site_step": (site_tables.step, "sites"),
    "site_runs": (site_tables.runs, "sites"),
    "churn": (churn.table, "churn"),
    "codec": (codec.table, "codec"),
    "host": (host.table, "host"),
    "memory": (memory.table, "memory"),
    "worker_state": (worker_state.table, "worker_state"),
    "corpus": (corpus.table, "corpus"),
    "hub_load": (hub_load.table, "hub_load"),
    "startup": (startup.table, "startup"),
    "script_job": (script_job.table, "script_job"),
}
# Until these have run, the page says so in their place.
GPU_TABLES = {"gpu_cost": gpu.cost, "gpu_accuracy": gpu.accuracy}


def with_block(page: str, marker: str, text: str) -> str:
    block = f"<!-- {marker} -->\n{text}<!-- end -->"
    page, count = re.subn(rf"<!-- {marker} -->.*?<!-- end -->", block, page, flags=re.DOTALL)
    return page if count else sys.exit(f"{PAGE.name} has no place for {marker}.")


def with_all_tables(page: str) -> str:
    for marker, (table, suite) in TABLES.items():
        try:
            page = with_block(page, marker, saved.as_markdown(table(saved.load(suite))))
        except LookupError as error:
            sys.exit(f"The table {marker} lacks {error}: run its benchmark first.")
    for suite, table in GPU_TABLES.items():
        if results := saved.load(suite):
            origin = f"Measured on {saved.machines(suite)[0]}.\n\n"
            page = with_block(page, suite, origin + saved.as_markdown(table(results)))
    timed = "race_steps", "step", "sites", "codec", "host", "hub_load", "startup", "script_job"
    machines = dict.fromkeys(name for suite in timed for name in saved.machines(suite))
    return with_block(page, "machines", f"All times are from {' and '.join(machines)}.\n")


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="only fail if a table is out of date")
    only_checks = parser.parse_args().check
    settings = saved.as_markdown(race.settings(saved.load("race_steps")))
    for path, text in {PAGE: with_all_tables(PAGE.read_text()), SETTINGS: settings}.items():
        if not only_checks:
            path.write_text(text)
        elif text != path.read_text():
            sys.exit(f"{path.name} differs from the results: run python -m benchmarks.report")
    if not only_checks:
        picture.draw().savefig(PICTURE, dpi=110)
