"""A search along one setting at a time, with a fixed number of trials."""

import math
from collections.abc import Callable, Mapping, Sequence

from benchmarks.training import Options

_LADDER = range(-6, 7)
_FURTHER = [2 ** (sign * halves / 2) for halves in range(2, 10) for sign in (1, -1)]


def rounded_rate(rate: float) -> float:
    return float(f"{rate:.3g}")


def _alike(first: Options, second: Options) -> bool:
    """Rounding must not spend a trial on a rate that was tried."""
    same_rate = math.isclose(first["lr"], second["lr"], rel_tol=0.02)
    return same_rate and first | {"lr": 0} == second | {"lr": 0}


def search(
    start: Options,
    knobs: Mapping[str, Sequence[float]],
    trials: int,
    loss_of: Callable[[Options], float],
) -> Options:
    """The best of `trials` settings.

    It moves the learning rate by factors of 2, then each knob, and then the rate by factors of
    1.4. Each goes up for as long as that helps, or else down. Trials that are left go to rates
    further away, in case noise ended a walk early.
    """
    tried = [(loss_of(start), start)]

    def best() -> Options:
        return min(tried, key=lambda trial: trial[0])[1]

    def improves(name: str, value: float) -> bool:
        options = best() | {name: value}
        if len(tried) < trials and not any(_alike(options, earlier) for _, earlier in tried):
            tried.append((loss_of(options), options))
        return best() == options

    def walk(name: str, values: Sequence[float]) -> None:
        at = values.index(best()[name])
        for way in (values[at + 1 :], values[:at][::-1]):
            if way and improves(name, way[0]):
                all(improves(name, value) for value in way[1:])
                return

    def rates(factor: float) -> list[float]:
        return [rounded_rate(best()["lr"] * factor**power) for power in _LADDER]

    walk("lr", rates(2))
    for name, values in knobs.items():
        walk(name, values)
    walk("lr", rates(2**0.5))
    rate = best()["lr"]
    for factor in _FURTHER:
        improves("lr", rounded_rate(rate * factor))
    return best()
