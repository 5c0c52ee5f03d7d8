"""The picture of the race."""

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.race import finals
from benchmarks.race.contenders import RACES, VARIANTS
from benchmarks.race.tables import base_of, in_order
from benchmarks.timing import LINKS

_INK = "#111827"
# A variant has the colour of its method, and a dashed line.
_COLOURS = {
    "dense": _INK,
    "PowerSGD hook": "#a855f7",
    "post-local SGD": "#94a3b8",
    "DiLoCo": "#ea580c",
    "SparseLoCo": "#16a34a",
    "gsbp": "#2563eb",
}


def draw() -> Figure:
    figure = Figure(figsize=(13, 8.2), layout="constrained")
    rows = figure.subplots(len(RACES), len(LINKS), sharey="row")
    for (model, race), row in zip(RACES.items(), rows, strict=True):
        for link, axes in zip(race.links, row, strict=False):
            _draw_race(axes, model, link)
        for axes in row[len(race.links) :]:
            axes.set_axis_off()
        row[0].set_ylabel(f"Test {race.workload.score}")
        row[0].yaxis.set_inverted(race.workload.score == "loss")
    handles = rows[0][0].get_legend_handles_labels()
    figure.legend(*handles, loc="center", bbox_to_anchor=(0.76, 0.18), ncols=2, frameon=False)
    figure.supxlabel("Wall time in seconds. Each point is a whole run, and up and left is better.")
    return figure


def _draw_race(axes: Axes, model: str, link: str) -> None:
    race, target = RACES[model], finals.target(model)
    for name in in_order(race.entrants):
        scores = finals.curve(model, name, link)
        times = [finals.seconds_for(model, name, link, steps) for steps in scores]
        style = {"linestyle": "--", "markerfacecolor": "white"} if name in VARIANTS else {}
        weight = {"linewidth": 2.4, "zorder": 3} if name.startswith("gsbp") else {"linewidth": 1.2}
        colour = _COLOURS[base_of(name)]
        axes.plot(times, list(scores.values()), marker="o", c=colour, label=name, **style, **weight)
    axes.axhline(target, color=_INK, linestyle=":", linewidth=1, label="dense's final quality")
    limit = "the limit: dense's steps\nwith no exchange"
    axes.plot(finals.limit_s(model, link), target, "*", c="#dc2626", ms=13, zorder=4, label=limit)
    axes.set_title(f"{race.title} on {race.workload.replicas} replicas\n{link}", fontsize=10)
    axes.set_xscale("log")
    low, high = axes.get_xlim()
    ticks = [t for t in (10, 15, 20, 30, 50, 100, 200, 300, 500, 1000) if low < t < high]
    ticks = ticks[:: 1 + len(ticks) // 7]
    axes.set_xticks(ticks, map(str, ticks))
    axes.minorticks_off()
    axes.spines[["top", "right"]].set_visible(False)
