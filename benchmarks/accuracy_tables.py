"""The tables about accuracy."""

from collections import defaultdict
from typing import Any

from benchmarks.machine import Results, Rows, load
from benchmarks.models import PAIRS
from benchmarks.trials import Evaluations
from gsbp_api.comparisons.intervals import estimate_difference


def accuracy(results: Results) -> Rows:
    finals = _finals(results)
    yield ["Setting", "Method", "Ratio", "Accuracy on each seed, %", "Against dense, points"]
    for (setting, method), runs in finals.items():
        dense = finals.get((setting, "dense"), {})
        paired = (seed for seed in runs if seed in dense)
        changes = [100 * (runs[s]["accuracy"] - dense[s]["accuracy"]) for s in paired]
        ratio = min(run["compression_ratio"] for run in runs.values())
        scores = ", ".join(f"{100 * run['accuracy']:.2f}" for run in runs.values())
        difference = with_interval(changes) if changes and method != "dense" else ""
        yield [setting, method, f"{ratio:.1f}x", scores, difference]


def elastic(results: Results) -> Rows:
    calm, changes = load("images"), []
    yield ["Seed", "Steps with 3 workers", "Recovery, s", "Ratio", "Accuracy, %", "Dense, %"]
    for seed, run in results.items():
        scores = 100 * run["accuracy"], 100 * calm[f"4 workers/dense/{seed}"][-1]["accuracy"]
        changes.append(scores[0] - scores[1])
        steps = f"{run['steps with 3 workers']} of {run['step']}"
        figures = f"{run['recovery_s']:.0f}", f"{run['compression_ratio']:.1f}x"
        yield [seed, steps, *figures, *(f"{score:.2f}" for score in scores)]
    yield ["Difference", "", "", "", with_interval(changes), ""]


def models(results: Results) -> Rows:
    headings = "Model", "Pixels", "Peak rate", "Steps", "Shared momentum"
    yield [*headings, "Dense, %", "`gsbp`, %", "Ratio", "Points"]
    for pair in PAIRS:
        dense, ours = (results[pair.trial(method)] for method in ("dense", "gsbp"))
        change = 100 * (ours[-1]["accuracy"] - dense[-1]["accuracy"])
        ratio = f"{ours[-1]['compression_ratio']:.1f}x"
        *recipe, shared = pair
        setting = *map(str, recipe), "on" if shared else "off"
        yield [*setting, _percent(dense), _percent(ours), ratio, f"{change:+.2f}"]


def detection(results: Results) -> Rows:
    yield ["Method", "Seed", "Ratio", "AP50", "mAP"]
    for name, (*_, last) in sorted(results.items()):
        scores = (f"{last[score]:.3f}" for score in ("ap50", "map"))
        yield [*name.split("/"), f"{last['compression_ratio']:.1f}x", *scores]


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
