"""Results as tables in a terminal."""

from collections.abc import Mapping, Sequence

from rich.console import Group
from rich.table import Column, Table
from rich.text import Text

from gsbp_api.comparisons.schemas import Comparison
from gsbp_api.comparisons.table import FIRST_TIME_COLUMN, table_rows
from gsbp_api.schemas import Job
from gsbp_api.units import Spelling, cell, megabytes, milliseconds, ratio
from gsbp_ray.records.run import Summary
from gsbp_ray.spec.tasks import SCORES

_SUMMARY_ROWS: dict[str, tuple[str, Spelling]] = {
    "loss": ("Training loss", "{:.4f}".format),
    "overall_ratio": ("Ratio of all bytes", ratio),
    "compression_ratio": ("  of the steps alone", ratio),
    "bytes_sent": ("Sent by each worker's steps", megabytes),
    "other_bytes": ("  and outside the steps", megabytes),
    "step_ms": ("Step time", milliseconds),
    "data_ms": ("  waiting for data", milliseconds),
    "wait_ms": ("  waiting for the network", milliseconds),
    "tokens_per_s": ("Tokens a second", "{:,.0f}".format),
}


def summary_table(summaries: Mapping[str, Summary]) -> Table:
    table = Table("", *(Column(Text(name), justify="right") for name in summaries))
    each = list(summaries.values())
    rows: list[tuple[str, Spelling, list[float | None]]] = []
    for name, kind in SCORES.items():
        rows.append((kind.heading, kind.spell, [summary.scores.get(name) for summary in each]))
        before = [summary.initial_scores.get(name) for summary in each]
        rows.append(("  before the first step", kind.spell, before))
    for name in sorted({name for summary in each for name in summary.logged}):
        rows.append((name, "{:,.5g}".format, [summary.logged.get(name) for summary in each]))
    for field, (label, spell) in _SUMMARY_ROWS.items():
        rows.append((label, spell, [getattr(summary, field) for summary in each]))
    for label, spell, values in rows:
        if any(value is not None for value in values):
            table.add_row(Text(label), *(cell(value, spell) for value in values))
    return table


def shown_state(job: Job) -> str:
    return "stopping" if job.stopping else job.state


def job_table(jobs: Sequence[Job]) -> Table:
    headings = "Done", "Score", "Ratio,\nall bytes", "Ratio,\nsteps"
    figures = (Column(heading, justify="right") for heading in headings)
    table = Table(Column("Id", no_wrap=True), "Name", "State", *figures, box=None, pad_edge=False)
    for job in jobs:
        total, summary = job.progress.total_steps, job.summary
        table.add_row(
            *(job.id, Text(job.name), shown_state(job)),
            f"{100 * job.progress.step // total}%" if total else "-",
            *(
                cell(summary.score, job.spec.task_facts.scores[0].spell),
                cell(summary.overall_ratio, ratio),
                cell(summary.compression_ratio, ratio),
            ),
        )
    return table


def comparison_table(comparison: Comparison) -> Group:
    """In two halves, since all its columns do not fit a terminal."""
    rows = table_rows(comparison)
    times = [[row[0], *row[FIRST_TIME_COLUMN:]] for row in rows]
    return Group(_plain_table([row[:FIRST_TIME_COLUMN] for row in rows]), "", _plain_table(times))


def _plain_table(cells: Sequence[Sequence[str]]) -> Table:
    (first, *headings), *rows = cells
    table = Table(first, *(Column(name, justify="right") for name in headings), box=None)
    for row in rows:
        table.add_row(*map(Text, row))
    return table
