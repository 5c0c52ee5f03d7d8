"""A comparison's table as text, for the terminal and for its report."""

from gsbp_api.comparisons.schemas import Comparison, Entry, Estimate, PlannedRun
from gsbp_api.units import cell, megabytes, milliseconds, ratio
from gsbp_ray.spec.scores import ScoreKind

FIRST_TIME_COLUMN = 7  # the method, its score and its bytes come before it


def table_rows(comparison: Comparison) -> list[list[str]]:
    """The headings first."""
    kind, target = comparison.request.spec.task_facts.scores[0], comparison.target
    times = (
        "Step",
        "Speed against dense",
        f"To {'target' if target is None else kind.spell(target)}",
    )
    headings = [
        "Method",
        kind.heading + ", %" * kind.is_share,
        f"Against dense, {kind.unit}".rstrip(", "),
    ]
    headings += ["Ratio, all bytes", "Ratio, steps", "Sent in steps", "Other bytes"]
    headings += [title + ", projected" * comparison.is_projected for title in times]
    return [[*headings, "Seeds"], *(_row(entry, kind, target) for entry in comparison.entries)]


def _row(entry: Entry, kind: ScoreKind, target: float | None) -> list[str]:
    falls_short = entry.score and target is not None and entry.time_to_target_s is None
    reach = " ({:.2f} to {:.2f})".format(*entry.speedup_interval) if entry.speedup_interval else ""
    return [
        entry.label,
        _estimate(entry.score, kind, ""),
        _estimate(entry.difference, kind, "+"),
        cell(entry.overall_ratio, ratio),
        cell(entry.compression_ratio, ratio),
        cell(entry.bytes_sent, megabytes),
        cell(entry.other_bytes, megabytes),
        cell(entry.step_ms, milliseconds),
        cell(entry.speedup, "{:.2f}x".format) + reach,
        "not reached" if falls_short else cell(entry.time_to_target_s, "{:,.1f} s".format),
        ", ".join(map(_seed, entry.runs)),
    ]


def _seed(run: PlannedRun) -> str:
    state = "left out" if run.missing and run.state == "succeeded" else run.state
    return str(run.seed) if state == "succeeded" else f"{run.seed}: {state}"


def _estimate(estimate: Estimate | None, kind: ScoreKind, sign: str) -> str:
    if estimate is None:
        return "-"
    margin = "" if estimate.margin is None else f" ± {kind.spell_amount(estimate.margin)}"
    return f"{kind.spell_amount(estimate.mean, sign)}{margin}"
