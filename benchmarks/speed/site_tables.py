"""The tables on sites and their hub."""

from statistics import fmean

from benchmarks.saved import Results, Rows
from benchmarks.speed.sites import SEEDS
from gsbp_ray.spec.decisions import RoundPlan

RUNS = {
    "unequal": "Speeds of 1, 1, 1/2 and 1/4, with equal batches, as in a script",
    "sized": "The same speeds, with batches of 8, 8, 4 and 2, as in a job",
}


def step(results: Results) -> Rows:
    yield ["Parameters", "No exchange", "Through the hub", "Ratio of the two", "Last plan"]
    for name, trial in results.items():
        if name.startswith("step/"):
            alone, joined = (fmean(s["step_ms"] for s in trial[key]) for key in ("alone", "sites"))
            plan = RoundPlan.of(trial["sites"][-1]["plan"])
            yield [
                name[5:],
                f"{alone:.1f} ms",
                f"{joined:.1f} ms",
                f"{joined / alone:.2f}",
                str(plan),
            ]


def _speed(sites: list[Results]) -> float:
    return sum(1 / site["step_ms"] for site in sites)


def runs(results: Results) -> Rows:
    yield ["Four sites", "Seeds", "Throughput", "Loss", "Dense's loss", "Over dense, by seed"]
    for kind, title in RUNS.items():
        trials = [results[f"{kind}/{seed}"] for seed in SEEDS]
        losses = [(trial["sites"][0]["loss"], trial["dense"]["loss"]) for trial in trials]
        yield [
            title,
            str(len(trials)),
            f"{fmean(_speed(trial['sites']) / _speed(trial['alone']) for trial in trials):.1%}",
            *(f"{fmean(column):.3f}" for column in zip(*losses, strict=True)),
            ", ".join(f"{ours / dense - 1:+.1%}" for ours, dense in losses),
        ]
