"""On which links compression would pay with GPUs, by the projection that comparisons use."""

from bisect import bisect_left

from benchmarks.saved import Rows
from gsbp_api.comparisons.projection import Link, project_step_ms
from gsbp_ray.records.run import Summary
from gsbp_ray.transport.channel import ring_bytes

# Assumed, and not measured: parameters, a GPU's step, and what gsbp adds to it.
GPU_CASES = [(25.6e6, 100, 2), (25.6e6, 400, 2), (61.1e6, 30, 4), (3.5e6, 100, 2)]
GPU_NODES = 4


def table() -> Rows:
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
