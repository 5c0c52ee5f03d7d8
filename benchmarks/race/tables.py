"""The tables and the picture of the race."""

import math
from statistics import mean
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks import step
from benchmarks.machine import Results, Rows, load
from benchmarks.race import finals, others
from benchmarks.race.contenders import OTHERS, RACING, VARIANTS, Options
from benchmarks.race.timing import ALONE
from benchmarks.race.tuning import tuned
from benchmarks.race.workloads import WORKLOADS
from gsbp_ray.spec.decisions import RoundPlan

LINKS = {link: link.replace("bit", "bit/s") for link in step.LINKS}
MODELS = {"transformer": "Transformer", "resnet": "ResNet"}
# In the order of the tables. A variant has the colour of its method, and a dashed line.
COLOURS = {
    "dense": "#111827",
    "fp16 hook": "#111827",
    "PowerSGD hook": "#a855f7",
    "post-local SGD": "#94a3b8",
    "DiLoCo": "#ea580c",
    "streaming DiLoCo": "#ea580c",
    "SparseLoCo": "#16a34a",
    "SparseLoCo, H=15": "#16a34a",
    "gsbp": "#2563eb",
    "gsbp, auto": "#2563eb",
}
AUTO = "gsbp, auto"
_SPELLED = {"method", "precision", "rank"}  # by a contender's name, or in the text


class Pace(NamedTuple):
    opening_steps: int
    opening_ms: float
    step_ms: float

    @classmethod
    def of(cls, model: str, name: str, link: str) -> "Pace":
        timed = load("race_steps")[f"{model}/{link}"][name]
        total_ms = sum(steps * ms for steps, ms in timed["stretches"])
        return cls(*timed["opening"], total_ms / sum(steps for steps, _ in timed["stretches"]))

    def seconds(self, steps: float) -> float:
        later = steps - self.opening_steps
        return (self.opening_steps * self.opening_ms + later * self.step_ms) / 1000


def arrivals(_: Results) -> Rows:
    columns = [(model, link) for model in MODELS for link in LINKS]
    seconds = {column: {name: _arrival(*column, name) for name in COLOURS} for column in columns}
    yield ["Seconds", *(f"{MODELS[model]}, {LINKS[link]}" for model, link in columns)]
    for name in COLOURS:
        yield [name, *(_spell_arrival(seconds[column], name) for column in columns)]
    yield ["Best rival over `auto`", *(f"{_lead(seconds[c]):.2f}" for c in columns)]
    limits = {(m, link): Pace.of(m, ALONE, link).seconds(WORKLOADS[m].steps) for m, link in columns}
    over_limit = (f"{(seconds[c][AUTO] or math.inf) / limits[c]:.2f}" for c in columns)
    yield ["`auto` over dense's steps with no exchange", *over_limit]


def steps(_: Results) -> Rows:
    yield ["Model", "Method", "Steps to the target", *(f"ms at {link}" for link in LINKS.values())]
    for model, title in MODELS.items():
        for name in *COLOURS, ALONE:
            needed = [] if name == ALONE else [_steps(model, link, name) for link in LINKS]
            spelled = [f"{count:,.0f}" if count else "not reached" for count in needed]
            paces = (f"{Pace.of(model, name, link).step_ms:.1f}" for link in LINKS)
            yield [title, name, "; ".join(spelled[: 1 if len({*spelled}) == 1 else None]), *paces]


def settings(_: Results) -> Rows:
    yield ["Method", *MODELS.values()]
    for name in RACING:
        yield [name, *(_spell(tuned(model, name)) for model in MODELS)]
    timed = load("race_steps")
    for link, title in LINKS.items():
        chosen = (timed[f"{model}/{link}"][AUTO]["decisions"][-1] for model in MODELS)
        yield [f"auto at {title}", *(str(RoundPlan.of(d)) for d in chosen)]


def long_run(_: Results) -> Rows:
    yield ["Method", "Settings", "Test loss", *(f"Seconds at {link}" for link in LINKS.values())]
    for name in finals.IN_LONG_RUN:
        options, scores = finals.long_run(name)
        seconds = (f"{_long_seconds(name, link):.0f}" for link in LINKS)
        yield [name, _spell(options), f"{scores['loss']:.3f}", *seconds]


def other_methods(_: Results) -> Rows:
    compared = {name: others.compare(name) for name in OTHERS}
    percent = {name: [100 * run["accuracy"] for run in compared[name][1]] for name in OTHERS}
    yield ["Method", "Settings", "Ratio", "Accuracy on each seed, %", "Against dense, points"]
    for name in sorted(OTHERS, key=lambda name: -mean(percent[name])):
        options, runs = compared[name]
        changes = [own - dense for own, dense in zip(percent[name], percent["dense"], strict=True)]
        yield [
            f"`{name}`",
            _spell(options),
            f"{runs[0].get('ratio', 1):.1f}x",
            ", ".join(f"{score:.2f}" for score in percent[name]),
            "" if name == "dense" else f"{mean(changes):+.2f}",
        ]


def plot() -> Figure:
    figure = Figure(figsize=(13, 8.2), layout="constrained")
    *rows, long_row = figure.subplots(3, len(LINKS), sharey="row")
    for model, row in zip(MODELS, rows, strict=True):
        for link, axes in zip(LINKS, row, strict=True):
            scale = 100 if WORKLOADS[model].score == "accuracy" else 1
            for name in COLOURS:
                scores, pace = finals.curve(model, name, link), Pace.of(model, name, link)
                points = [(pace.seconds(count), scale * score) for count, score in scores.items()]
                _draw(axes, name, points)
            _finish(axes, f"{MODELS[model]}, {LINKS[link]}", scale * finals.target(model))
        row[0].set_ylabel("Test accuracy, %" if scale > 1 else "Test loss")
    times = [_long_seconds(name, link) for name in finals.IN_LONG_RUN for link in LINKS]
    for link, axes in zip(LINKS, long_row, strict=True):
        for name in finals.IN_LONG_RUN:
            _draw(axes, name, [(_long_seconds(name, link), finals.long_run(name)[1]["loss"])])
        axes.set_xlim(0.8 * min(times), 1.25 * max(times))
        axes.set_ymargin(1)
        title = f"Transformer, {finals.LONG_FACTOR}x as long,\n{LINKS[link]}"
        _finish(axes, title, finals.long_run("dense")[1]["loss"])
        axes.set_xlabel("Wall time, seconds")
    long_row[0].set_ylabel("Test loss")
    for row in rows[0], long_row:
        row[0].invert_yaxis()
    handles = rows[0][0].get_legend_handles_labels()
    figure.legend(*handles, loc="outside lower center", ncols=5, frameon=False)
    figure.suptitle(
        "Each point is a run on two CPU workers, at its steps times the measured step time.\n"
        "Up and left is better, and the dotted line is dense's final quality."
    )
    return figure


def _draw(axes: Axes, name: str, points: list[tuple[float, float]]) -> None:
    style = {"linestyle": "--", "markerfacecolor": "white"} if name in VARIANTS else {}
    weight = {"linewidth": 2.4, "zorder": 3} if name.startswith("gsbp") else {"linewidth": 1.2}
    times, scores = zip(*points, strict=True)
    axes.plot(times, scores, marker="o", color=COLOURS[name], label=name, **style, **weight)


def _finish(axes: Axes, title: str, target: float) -> None:
    axes.axhline(target, color="#111827", linestyle=":", linewidth=1)
    axes.set_title(title, fontsize=10)
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    ticks = [t for t in (10, 20, 30, 50, 100, 200, 300, 500, 1000) if low < t < high]
    ticks = ticks[:: 1 + len(ticks) // 7]
    axes.set_xticks(ticks, map(str, ticks))
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)


def _steps(model: str, link: str, name: str) -> float | None:
    return finals.steps_to_target(model, finals.curve(model, name, link), finals.target(model))


def _arrival(model: str, link: str, name: str) -> float | None:
    needed = _steps(model, link, name)
    return needed and Pace.of(model, name, link).seconds(needed)


def _long_seconds(name: str, link: str) -> float:
    """SparseLoCo's step depends on its period. DiLoCo's second try changes only numbers."""
    model = finals.LONG_MODEL
    authors_period = name == "SparseLoCo" and finals.long_run(name)[0] != tuned(model, name)
    pace = Pace.of(model, "SparseLoCo, H=15" if authors_period else name, link)
    return pace.seconds(finals.LONG_FACTOR * WORKLOADS[model].steps)


def _spell_arrival(seconds: dict[str, float | None], name: str) -> str:
    if (own := seconds[name]) is None:
        return "not reached"
    return f"**{own:.1f}**" if own == min(filter(None, seconds.values())) else f"{own:.1f}"


def _lead(seconds: dict[str, float | None]) -> float:
    arrived = {name: time for name, time in seconds.items() if time}
    ours = arrived.get(AUTO, math.inf)
    return min(time for name, time in arrived.items() if not name.startswith("gsbp")) / ours


def _spell(options: Options) -> str:
    return ", ".join(f"{key} {value:g}" for key, value in options.items() if key not in _SPELLED)
