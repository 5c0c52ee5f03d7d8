"""The tables about time and bytes on a link."""

from bisect import bisect_left
from itertools import product
from statistics import median

from benchmarks.machine import Results, Rows
from benchmarks.projection import METHODS
from benchmarks.step import FAST_LINK, LINKS, MODELS
from gsbp_api.comparisons.projection import EVERY_STEP, Link, project_step_ms
from gsbp_ray.collective.channel import ring_bytes
from gsbp_ray.spec.records import Summary

# Assumed, and not measured: parameters, a GPU's step, and what gsbp adds to it.
GPU_CASES = [(25.6e6, 100, 2), (25.6e6, 400, 2), (61.1e6, 30, 4), (3.5e6, 100, 2)]
GPU_NODES = 4


def step(results: Results) -> Rows:
    headings = "Link", "Model", "Plan", "No exchange, ms", "`gsbp` over that"
    yield [*headings, "Its codec and waiting", "Dense DDP over `gsbp`"]
    for link, model in product(LINKS, MODELS):
        runs, dense = (results[f"{link}/{model}"].get(key) for key in ("runs", "dense"))
        ratios = [run["ms"] / run["none_ms"] for run in runs]
        own_share = median((run["codec_ms"] + run["wait_ms"]) / run["none_ms"] for run in runs)
        yield [
            link.replace("bit", "bit/s"),
            model,
            "; ".join(dict.fromkeys(run["plan"] for run in runs)),
            f"{median(run['none_ms'] for run in runs):,.0f}",
            f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})",
            f"{own_share:.1%}",
            f"{dense['ms'] / runs[-1]['ms']:.1f}" if dense else "",
        ]


def wire(results: Results) -> Rows:
    yield ["Model", "`gsbp` reports", "The interface counts", "Dense DDP, counted", "Counted ratio"]
    for model in MODELS:
        trial = results[f"{FAST_LINK}/{model}"]
        ours, dense = trial["runs"][0], trial["dense"]
        counts = (f"{count:,}" for count in (ours["reported_bytes"], ours["bytes"], dense["bytes"]))
        yield [model, *counts, f"{dense['bytes'] / ours['bytes']:.1f}x"]


def replicas(results: Results) -> Rows:
    yield ["Workers", "`gsbp` reports", "Its ratio", "The interface counts", "Over the report"]
    for workers, row in results.items():
        reported, counted = row["reported"], row["counted"]
        ratio, excess = f"{row['dense'] / reported:.2f}x", f"{counted / reported - 1:+.1%}"
        yield [workers, f"{reported:,}", ratio, f"{counted:,}", excess]


def break_even() -> Rows:
    gains = {1: "Break-even", 1.1: "1.1x dense's speed", 2: "2x dense's speed"}
    headings = "Parameters", "Assumed step, ms", "Assumed codec, ms"
    yield [*headings, *(f"{title}, Gbit/s" for title in gains.values())]
    for parameters, step_ms, codec_ms in GPU_CASES:
        limits = (f"{_fastest_link(parameters, step_ms, codec_ms, g) / 1000:.1f}" for g in gains)
        yield [f"{parameters / 1e6:g} M", str(step_ms), str(codec_ms), *limits]


def _fastest_link(parameters: float, step_ms: float, codec_ms: float, gain: float) -> int:
    """In Mbit/s: the projected step of gsbp is `gain` times as fast as dense's up to there."""
    dense_bytes = round(ring_bytes(4 * parameters, GPU_NODES))

    def run(ms: float, ratio: int) -> Summary:
        sent = dense_bytes // ratio
        return Summary(step_ms=ms, busy_ms=ms, bytes_sent=sent, dense_bytes=dense_bytes)

    def falls_short(mbit: int) -> bool:
        dense, ours = run(step_ms, 1), run(step_ms + codec_ms, 100)
        dense_ms = project_step_ms("dense", dense, dense, 1, Link(mbit))
        return dense_ms < gain * project_step_ms("gsbp", ours, dense, 1, Link(mbit))

    return bisect_left(range(1, 10**7), True, key=falls_short)


def projection(results: Results) -> Rows:
    yield ["Method", "Mbit/s", "Round trip, ms", "Projected, ms", "Real, ms", "Error"]
    for name, run in results.items():
        label, mbit, latency_ms = name.split("/")
        if float(mbit):
            settings = dict(METHODS[label])
            method, link = settings.pop("method", "gsbp"), Link(float(mbit), float(latency_ms))
            own, dense = (Summary(**results[f"{base}/0/0"]) for base in (label, "dense"))
            plan = EVERY_STEP._replace(**settings)
            projected = project_step_ms(method, own, dense, run["steps"], link, plan)
            real = Summary(**run).pace.step_ms
            error = f"{projected / real - 1:+.0%}"
            yield [label, mbit, latency_ms, f"{projected:,.1f}", f"{real:,.1f}", error]
