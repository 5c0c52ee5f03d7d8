"""The tables about time and bytes on a link."""

from bisect import bisect_left
from statistics import median

from benchmarks.machine import Results, Rows
from gsbp_api.comparisons.projection import Link, project_step_ms
from gsbp_ray.collective.channel import ring_bytes
from gsbp_ray.spec.records import Summary

CONTENDERS = {
    "none": "No exchange",
    "gsbp": "`gsbp`",
    "gsbp hook": "`gsbp` as a hook",
    "post-local": "Post-local SGD",
    "powersgd": "PowerSGD hook",
    "fp16": "fp16 hook",
    "dense": "Dense DDP",
}
# Assumed, and not measured: parameters, a GPU's step, and what gsbp adds to it.
GPU_CASES = [(25.6e6, 100, 2), (25.6e6, 400, 2), (61.1e6, 30, 4), (3.5e6, 100, 2)]
GPU_NODES = 4


def speed(results: Results) -> Rows:
    yield ["Model", "Precision", "Link", *CONTENDERS.values()]
    for name, links in results.items():
        for link, row in links.items():
            times = (f"{row[c]['ms']:,.0f} ({row[c]['over_gsbp']:.2f})" for c in CONTENDERS)
            yield [*name.split("/"), link, *times]


def overlap(results: Results) -> Rows:
    headings = "Model", "Link", "No exchange, ms", "`auto` over that", "Its codec and waiting"
    yield [*headings, "It chose"]
    for name, row in results.items():
        ratios, (_, *decisions) = row["over_none"], row["decisions"]
        own_share = (row["codec_ms"] + row["wait_ms"]) / row["none_ms"]
        chosen = "; then ".join(f"{d['ratio']:g}x, delay {d['delay']}" for d in decisions)
        spread = f"{median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
        yield [*name.split("/"), f"{row['none_ms']:,.0f}", spread, f"{own_share:.1%}", chosen]


def wire(results: Results) -> Rows:
    yield ["Model", "`gsbp` reports", "The interface counts", "Dense DDP, counted", "Counted ratio"]
    for model, row in _at_one_gigabit(results).items():
        ours, dense = row["gsbp"], row["dense"]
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
    yield ["Model", "Method", "Mbit/s", "Projected, ms", "Real, ms", "Error"]
    for name, runs in results.items():
        model, method, link = name.split("/")
        if link == "unshaped":
            continue
        bases = (results[f"{model}/{m}/unshaped"] for m in (method, "dense"))
        projected = median(
            project_step_ms(method, Summary(**own), Summary(**dense), own["steps"], Link(int(link)))
            for own, dense in zip(*bases, strict=True)
        )
        real = median(run["step_ms"] for run in runs)
        yield [
            *name.split("/"),
            f"{projected:,.1f}",
            f"{real:,.1f}",
            f"{projected / real - 1:+.0%}",
        ]


def projection_with_latency(results: Results) -> Rows:
    yield ["Method", "Mbit/s", "Round trip, ms", "Projected, ms", "Real, ms", "Error"]
    for name, run in results.items():
        label, mbit, latency_ms = name.split("/")
        if float(mbit):
            method, _, delay = label.partition(", delay ")
            bases = (Summary(**results[f"{base}/0/0"]) for base in (label, "dense"))
            link = Link(float(mbit), float(latency_ms))
            projected = project_step_ms(method, *bases, run["steps"], link, int(delay or 0))
            real = Summary(**run).pace.step_ms
            error = f"{projected / real - 1:+.0%}"
            yield [label, mbit, latency_ms, f"{projected:,.1f}", f"{real:,.1f}", error]


def _at_one_gigabit(results: Results) -> Results:
    in_fp32 = (name for name in results if name.endswith("/fp32"))
    return {name.removesuffix("/fp32"): results[name]["1gbit"] for name in in_fp32}
