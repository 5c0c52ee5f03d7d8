"""Live progress in a terminal. Names and reasons are users' text, never Rich markup."""

import shlex
import time
from collections.abc import Mapping
from typing import Self

from rich import progress as bars
from rich.console import Console
from rich.table import Column

from gsbp_api.units import ratio
from gsbp_ray.records.run import Progress, Summary
from gsbp_ray.spec.job import JobSpec

console = Console(markup=False, highlight=False, emoji=False)
if not console.is_terminal:
    console.width = 200  # a pipe has no edge to wrap at
_QUIET_S = 60


def invitation(spec: JobSpec, code: str | None) -> str:
    assert spec.sites
    data = " --data PATH" if spec.data.path else ""
    if script := spec.script:
        data = f" --script PATH -- {shlex.join(script.args)}".removesuffix(" -- ")
    return f"It starts with {spec.sites.min} sites. On each other machine: gsbp join {code}{data}"


def spell_progress(progress: Progress) -> str:
    total = progress.total_steps
    return f"step {progress.step:,}{f' of {total:,}' if total else ''}"


class JobBars:
    """One bar for each job, on stderr. Without a terminal, a line for each state and minute."""

    def __init__(self, names: Mapping[str, str]) -> None:
        self._names, self._states = names, dict.fromkeys(names, "")
        self._printed_at = dict.fromkeys(names, 0.0)
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self._bars = bars.Progress(
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(bar_width=20),
            # It wraps in a narrow terminal, where it would otherwise lose its end.
            bars.TextColumn("{task.fields[note]}", markup=False, table_column=Column()),
            console=self._console,
            refresh_per_second=2,
            disable=not self._console.is_terminal,
        )
        self._tasks = {key: self._bars.add_task(names[key], total=None, note="") for key in names}

    def __enter__(self) -> Self:
        self._bars.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._bars.__exit__(None, None, None)

    def show(
        self, key: str, state: str, reason: str | None, progress: Progress, summary: Summary
    ) -> None:
        note, total = state, progress.total_steps
        if state in ("queued", "starting") and reason:
            note += f", {reason}"
        elif total or progress.step:
            note += f", {spell_progress(progress)}"
        if kind := summary.score_kind:
            note += f", {kind.title} {kind.spell(summary.scores[kind.name])}"
        if (overall := summary.overall_ratio) and (steps := summary.compression_ratio):
            note += f", ratio {ratio(overall)} (steps alone {ratio(steps)})"
        if state == "running" and progress.eta_s:
            note += f", {progress.eta_s // 60:.0f}:{int(progress.eta_s % 60):02d} left"
        self._bars.update(self._tasks[key], completed=progress.step, total=total, note=note)
        is_due = state == "running" and time.monotonic() - self._printed_at[key] > _QUIET_S
        if self._bars.disable and (is_due or self._states[key] != state):
            self._console.print(f"{self._names[key]}: {note}", soft_wrap=True)
            self._printed_at[key] = time.monotonic()
        self._states[key] = state
