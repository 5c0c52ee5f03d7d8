"""A comparison as one HTML page that needs nothing else: no script, and no other file."""

from collections.abc import Callable, Mapping, Sequence
from html import escape

import yaml

from gsbp_api.comparisons.schemas import Comparison
from gsbp_api.comparisons.table import table_rows
from gsbp_api.units import spell_seeds
from gsbp_ray.records.run import Metric
from gsbp_ray.spec.stored import as_document, with_hidden_values

POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_COLOURS = "#2563eb #ea580c #0d9488 #9333ea #ca8a04 #db2777 #65a30d #64748b".split()  # noqa: SIM905
_WIDTH, _HEIGHT, _LEFT, _EDGE, _TICKS = 520, 260, 64, 28, 4
_STYLE = """
body { max-width: 1100px; margin: auto; padding: 16px; font: 15px/1.5 system-ui, sans-serif }
h1, p, pre { overflow-wrap: anywhere; white-space: pre-wrap }
.verdict { border-left: 4px solid #2563eb; padding-left: 12px; font-size: 17px }
.scrolls { overflow-x: auto } table { border-collapse: collapse; width: 100% }
th, td { padding: 6px 10px; border-bottom: 1px solid #ccc; text-align: right }
td { white-space: nowrap } :is(th, td):first-child { text-align: left; white-space: normal }
figure { display: inline-block; width: min(520px, 100%); margin: 16px 0 0 } svg { font-size: 12px }
"""

Line = tuple[str, list[tuple[float, float]]]  # a colour, and its points


def as_html(comparison: Comparison, evaluations: Mapping[str, Sequence[Metric]]) -> str:
    """`evaluations` are those of each job that has succeeded, by its id."""
    spec = comparison.request.spec
    kind, (headings, *rows) = spec.task_facts.scores[0], table_rows(comparison)
    by_step: list[Line] = []
    by_time: list[Line] = []
    legend, seeds = "", comparison.seeds
    for number, entry in enumerate(comparison.entries):
        colour = _COLOURS[number % len(_COLOURS)]
        legend += f'<span style="color: {colour}">● {escape(entry.label)}</span> '
        for run in entry.runs:
            if run.seed in seeds[:1] and (scored := evaluations.get(run.job_id or "")):
                step_s, byte_s = (run.added_ms or 0) / 1000, run.added_s_per_other_byte or 0
                times = (m.elapsed_s + m.step * step_s + m.other_bytes * byte_s for m in scored)
                by_step.append((colour, [(m.step, m.score or 0) for m in scored]))
                by_time.append(
                    (colour, [(at, m.score or 0) for at, m in zip(times, scored, strict=True)])
                )
    charts = _chart(f"{kind.heading} against steps", by_step, kind.spell) + _chart(
        f"{kind.heading} against seconds{', projected' * comparison.is_projected}",
        by_time,
        kind.spell,
    )
    request = yaml.safe_dump(
        with_hidden_values(as_document(comparison.request)), sort_keys=False, allow_unicode=True
    )
    table = _row("th", headings) + "".join(_row("td", row) for row in rows)
    work = spec.script.path if spec.script else f"{spec.model.name} · {spec.data.name}"
    about = f"{work} · {spec.cluster.workers} workers"
    return f"""<!doctype html>
<html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{POLICY}">
<title>{escape(comparison.name)} · gsbp-ray</title><style>{_STYLE}</style>
<h1>{escape(comparison.name)}</h1>
<p>{escape(about)} · {comparison.created_at:%Y-%m-%d %H:%M} UTC · {comparison.id}</p>
<p class="verdict">{escape(comparison.verdict)}</p>
<div class="scrolls"><table>{table}</table></div>
<p>{_on_seeds(seeds)}Intervals are 95%. Times are at each run's steady pace.</p>
<p>{legend}</p>{charts}
<details><summary>What was asked for</summary><pre>{escape(request)}</pre></details>
</html>
"""


def _on_seeds(seeds: Sequence[int]) -> str:
    listed = spell_seeds(seeds)
    return f"All figures are over {listed}, and the curves show seed {seeds[0]}. " if seeds else ""


def _row(tag: str, cells: Sequence[str]) -> str:
    return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"


def _chart(title: str, lines: Sequence[Line], spell: Callable[[float], str]) -> str:
    if not lines:
        return ""
    title = escape(title)  # a script names its own score
    xs, ys = zip(*(point for _, points in lines for point in points), strict=True)
    right, low, span = max(xs) or 1, min(ys), max(ys) - min(ys) or 0.01

    def place(x: float, y: float) -> tuple[float, float]:
        across, up = (_WIDTH - _LEFT - _EDGE) * x / right, (_HEIGHT - 2 * _EDGE) * (y - low) / span
        return round(_LEFT + across, 1), round(_HEIGHT - _EDGE - up, 1)

    parts = []
    for tick in range(_TICKS + 1):
        x, y = right * tick / _TICKS, low + span * tick / _TICKS
        (column, row), across = place(x, y), f"{x:,.{int(right < 20)}f}"
        parts += [
            f'<path d="M{_LEFT} {row}H{_WIDTH - _EDGE}" stroke="#ddd"/>',
            f'<text x="{_LEFT - 6}" y="{row + 4}" text-anchor="end">{spell(y)}</text>',
            f'<text x="{column}" y="{_HEIGHT - 8}" text-anchor="middle">{across}</text>',
        ]
    for colour, points in lines:
        placed = [place(*point) for point in points]
        corners = " ".join(f"{x},{y}" for x, y in placed)
        parts.append(
            f'<polyline points="{corners}" fill="none" stroke="{colour}" stroke-width="1.5"/>'
        )
        parts.append(f'<circle cx="{placed[-1][0]}" cy="{placed[-1][1]}" r="3" fill="{colour}"/>')
    frame = f'viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{title}"'
    svg = f"<svg {frame}>{''.join(parts)}</svg>"
    return f"<figure><figcaption>{title}</figcaption>{svg}</figure>"
