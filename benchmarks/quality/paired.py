"""Differences from dense training, paired by seed."""

from benchmarks.saved import Results
from gsbp_api.comparisons.intervals import estimate_difference


def by_seed(results: Results, setting: str) -> Results:
    """The runs of a setting, whose trials are named setting/seed."""
    runs = (name.rsplit("/", 1) for name in sorted(results))
    return {seed: results[f"{own}/{seed}"] for own, seed in runs if own == setting}


def with_interval(changes: list[float]) -> str:
    """Two seeds give no interval that is worth reading."""
    change = estimate_difference(changes, samples=None)
    return f"{change.mean:+.1f}" + (f" ± {change.margin:.1f}" if len(changes) > 2 else "")
