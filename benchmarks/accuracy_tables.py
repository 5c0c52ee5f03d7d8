"""The tables and the plot about accuracy."""

from collections import defaultdict
from statistics import mean
from typing import Any

from matplotlib.figure import Figure

from benchmarks.machine import Results, Rows, load
from benchmarks.models import PAIRS
from benchmarks.trials import Evaluations
from gsbp_api.comparisons.intervals import estimate_difference


def accuracy(results: Results) -> Rows:
    finals = _finals(results)
    yield ["Setting", "Method", "Ratio", "Accuracy on each seed, %", "Against dense, points"]
    for (setting, method), runs in finals.items():
        dense = finals[setting, "dense"]
        paired = (seed for seed in runs if seed in dense)
        changes = [100 * (runs[s]["accuracy"] - dense[s]["accuracy"]) for s in paired]
        ratio = min(run["compression_ratio"] for run in runs.values())
        scores = ", ".join(f"{100 * run['accuracy']:.2f}" for run in runs.values())
        difference = "" if method == "dense" else with_interval(changes)
        yield [setting, method, f"{ratio:.1f}x", scores, difference]


def elastic(results: Results) -> Rows:
    calm, changes = load("images"), []
    yield ["Seed", "Steps with 3 workers", "Recovery, s", "Ratio", "Accuracy, %", "Calm run, %"]
    for seed, run in results.items():
        scores = 100 * run["accuracy"], 100 * calm[f"4 workers/gsbp/{seed}"][-1]["accuracy"]
        changes.append(scores[0] - scores[1])
        steps = f"{run['steps with 3 workers']} of {run['step']}"
        figures = f"{run['recovery_s']:.0f}", f"{run['compression_ratio']:.1f}x"
        yield [seed, steps, *figures, *(f"{score:.2f}" for score in scores)]
    yield ["Difference", "", "", "", with_interval(changes), ""]


def rivals(results: Results) -> Rows:
    tried: dict[str, dict[float, Evaluations]] = defaultdict(dict)
    for name, evaluations in results.items():
        method, rate = name.split("/")
        tried[method][float(rate)] = evaluations

    def best(method: str) -> dict[str, Any]:
        finals = (run[-1] for run in tried[method].values() if run)
        return max(finals, key=lambda last: last["accuracy"])

    yield ["Method", "Ratio", "Best accuracy, %", "At each peak learning rate"]
    for method in sorted(tried, key=lambda method: -best(method)["accuracy"]):
        runs, last = sorted(tried[method].items()), best(method)
        each = "; ".join(f"{rate}: {_percent(run)}" for rate, run in runs)
        yield [method, f"{last['compression_ratio']:.1f}x", f"{100 * last['accuracy']:.2f}", each]


def models(results: Results) -> Rows:
    yield ["Model", "Pixels", "Peak rate", "Steps", "Dense, %", "`gsbp`, %", "Ratio", "Points"]
    for pair in PAIRS:
        dense, ours = (results[pair.trial(method)] for method in ("dense", "gsbp"))
        change = 100 * (ours[-1]["accuracy"] - dense[-1]["accuracy"])
        ratio = f"{ours[-1]['compression_ratio']:.1f}x"
        yield [*map(str, pair), _percent(dense), _percent(ours), ratio, f"{change:+.2f}"]


def detection(results: Results) -> Rows:
    yield ["Method", "Seed", "Ratio", "AP50", "mAP"]
    for name, (*_, last) in sorted(results.items()):
        scores = (f"{last[score]:.3f}" for score in ("ap50", "map"))
        yield [*name.split("/"), f"{last['compression_ratio']:.1f}x", *scores]


def plot_ratios(results: Results) -> Figure:
    finals = {m: runs for (setting, m), runs in _finals(results).items() if setting == "4 epochs"}
    swept = [runs for m, runs in finals.items() if m == "gsbp" or m.startswith("gsbp at")]
    seeds = set(finals["dense"]).intersection(*swept)

    def over_seeds(runs: dict[str, Any], figure: str) -> float:
        return mean(runs[seed][figure] for seed in seeds)

    points = [(over_seeds(r, "compression_ratio"), 100 * over_seeds(r, "accuracy")) for r in swept]
    figure = Figure(figsize=(6, 3), layout="constrained")
    axes = figure.subplots()
    axes.axhline(100 * over_seeds(finals["dense"], "accuracy"), color="#94a3b8", label="dense")
    axes.plot(*zip(*sorted(points), strict=True), "o-", color="#2563eb", label="gsbp")
    averaged = "one seed" if len(seeds) == 1 else f"the mean of {len(seeds)} seeds"
    title = f"resnet-mini, CIFAR-10, 4 workers, 4 epochs, {averaged}"
    axes.set(xscale="log", xlabel="Compression ratio", ylabel="Test accuracy, %", title=title)
    axes.set_xticks([30, 100, 300, 1000], ["30x", "100x", "300x", "1000x"])
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    return figure


def _finals(results: Results) -> dict[tuple[str, str], dict[str, Any]]:
    """By setting and method, each seed's last evaluation. Dense comes first, and then gsbp."""

    def place(name: str) -> tuple[Any, ...]:
        setting, method, seed = name.split("/")
        return setting, method != "dense", not method.startswith("gsbp"), len(method), method, seed

    finals: dict[tuple[str, str], dict[str, Any]] = defaultdict(dict)
    for name in sorted(results, key=place):
        setting, method, seed = name.split("/")
        finals[setting, method][seed] = results[name][-1]
    return finals


def with_interval(changes: list[float]) -> str:
    change = estimate_difference(changes, samples=None)
    margin = " (one seed)" if change.margin is None else f" ± {change.margin:.2f}"
    return f"{change.mean:+.2f}{margin}"


def _percent(evaluations: Evaluations) -> str:
    return f"{100 * evaluations[-1]['accuracy']:.2f}" if evaluations else "diverged"
