"""The tables about the small transformer's loss."""

from collections import defaultdict
from statistics import mean
from typing import Any

from benchmarks.accuracy_tables import with_interval
from benchmarks.language import PAIRS, SWEPT_RATES, trials
from benchmarks.machine import Results, Rows


def language(results: Results) -> Rows:
    runs = _by_trial(results)
    losses = {name: {seed: run["loss"] for seed, run in runs[name].items()} for name in runs}
    dense = [name for name in runs if name.startswith("long/dense/")]
    shared_seeds = set.intersection(*(set(runs[name]) for name in dense))
    best = losses[min(dense, key=lambda name: mean(losses[name][s] for s in shared_seeds))]
    yield ["Run", "Rate", "Ratio", "Loss on each seed", "Over dense's better rate, %"]
    for name in (name for name in trials() if name.startswith("long/") and name in runs):
        ratio = min(run["compression_ratio"] or 1 for run in runs[name].values())
        changes = [100 * (loss / best[s] - 1) for s, loss in losses[name].items() if s in best]
        each = ", ".join(f"{loss:.3f}" for loss in losses[name].values())
        difference = "" if name in dense else with_interval(changes)
        yield [*name.split("/")[1:], f"{ratio:.0f}x", each, difference]


def pairs(results: Results) -> Rows:
    yield ["Recipe", "Method", "Rate", "Rates tried", "Loss on each seed", "Over dense, %"]
    for recipe in PAIRS:
        losses = {}
        for method in "dense", "gsbp":
            tried = _validation_losses(results, recipe, method)
            lr = min(tried, key=tried.__getitem__)
            runs = _by_trial(results)[f"{recipe}/{method}/{lr}"]
            losses[method] = own = {seed: run["loss"] for seed, run in runs.items()}
            changes = [100 * (loss / losses["dense"][seed] - 1) for seed, loss in own.items()]
            each = ", ".join(f"{loss:.3f}" for loss in own.values())
            difference = with_interval(changes) if method == "gsbp" else ""
            yield [recipe, method, str(lr), ", ".join(map(str, tried)), each, difference]


def _validation_losses(results: Results, recipe: str, method: str) -> dict[float, float]:
    """The first seed's, for each rate that has run."""
    runs = {lr: results.get(f"{recipe}/{method}/{lr}/1") for lr in PAIRS[recipe][1]}
    return {lr: run["validation_loss"] for lr, run in runs.items() if run}


def sweep(results: Results) -> Rows:
    runs = _by_trial(results)
    methods = {"dense": "Dense", "gsbp": "`gsbp`", "no shared momentum": "Without shared momentum"}

    def spell(seeds: dict[str, Any]) -> str:
        return ", ".join(f"{r['loss']:.2f}" if r["loss"] else "diverged" for r in seeds.values())

    yield ["Peak rate", *methods.values()]
    for lr in SWEPT_RATES:
        yield [str(lr), *(spell(runs[f"sweep/{method}/{lr}"]) for method in methods)]


def _by_trial(results: Results) -> dict[str, dict[str, Any]]:
    runs: dict[str, dict[str, Any]] = defaultdict(dict)
    for name in sorted(results):
        trial, seed = name.rsplit("/", 1)
        runs[trial][seed] = results[name]
    return dict(runs)


def trainers(results: Results) -> Rows:
    titles = {
        "lightning": "Lightning",
        "transformers": "Hugging Face Trainer",
        "accelerate": "Accelerate",
        "ray_train": "Ray Train",
    }
    yield ["", "Loss, stock DDP", "Loss, gsbp", "Step, stock DDP", "Step, gsbp", "Times as fast"]
    for name, title in titles.items():
        stock, ours = results[name]["stock DDP"], results[name]["gsbp"]
        yield [
            title,
            *(f"{run['loss']:.3f}" for run in (stock, ours)),
            *(f"{run['step_ms']:.0f} ms" for run in (stock, ours)),
            f"{stock['step_ms'] / ours['step_ms']:.2f}",
        ]


def jobs(results: Results) -> Rows:
    yield ["Model", "Method", "Steps", "Validation loss", "Perplexity", "Ratio", "Tokens a second"]
    for key, run in results.items():
        yield [
            *key.split("/"),
            f"{run['steps']:,}",
            f"{run['scores']['eval_loss']:.3f}",
            f"{run['scores']['perplexity']:.2f}",
            f"{run['compression_ratio']:.1f}x",
            f"{run['tokens_per_s']:,.0f}",
        ]
