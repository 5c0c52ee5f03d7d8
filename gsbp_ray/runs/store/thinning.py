"""Fewer records for a chart, without losing the spikes that a chart is looked at for."""

from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter

from gsbp_ray.records.run import Metric

_EXTREMES = [
    *((pick, name) for name in ("loss", "score") for pick in (max, min)),
    *((max, name) for name in ("step_ms", "residual_norm")),
]
_PER_SPAN = len(_EXTREMES)
FEWEST_POINTS = _PER_SPAN + 2


def thin(metrics: Sequence[Metric], points: int) -> list[Metric]:
    """At most `points` of the records, unchanged: both ends, and each span of steps' extremes."""
    if len(metrics) <= points:
        return list(metrics)
    first, last = metrics[0], metrics[-1]
    spans, width = (points - 2) // _PER_SPAN, last.step - first.step + 1
    kept = {first.step: first, last.step: last}
    for _, group in groupby(metrics, lambda metric: (metric.step - first.step) * spans // width):
        span = list(group)
        chosen = [
            pick(known, key=attrgetter(name))
            for pick, name in _EXTREMES
            if (known := [metric for metric in span if getattr(metric, name) is not None])
        ]
        # A script's rare figures, such as an evaluation's, take the places that are left.
        chosen += [max(span, key=lambda metric: len(metric.logged))] * (len(chosen) < _PER_SPAN)
        kept |= {metric.step: metric for metric in chosen}
    return [kept[step] for step in sorted(kept)]
