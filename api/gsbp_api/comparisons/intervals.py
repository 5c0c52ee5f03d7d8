"""95% intervals from a few seeds, on one finite evaluation set.

Seeds show how runs vary. They cannot show how the evaluation set differs from the data that it
stands for, as all runs share it; that part is added in quadrature.
"""

import math
from collections.abc import Sequence
from statistics import fmean, stdev

from scipy.special import stdtrit

from gsbp_api.comparisons.schemas import Estimate

# A smaller gain is not worth any risk to the quality.
WORTHWHILE_SPEEDUP = 1.1
_Z = 1.96
# Even where two models agree on every sample, they may differ on about 3 in as many others.
_UNSEEN_DISAGREEMENTS = 2.4
_MOST_SEEDS = 50


def score_margin(share: float, samples: int | None) -> float:
    """Of one run's score, by Agresti and Coull. `samples` is None for a score that is no share."""
    if not samples:
        return 0
    adjusted = (share * samples + _Z**2 / 2) / (samples + _Z**2)
    reach = _Z * math.sqrt(adjusted * (1 - adjusted) / (samples + _Z**2))
    return reach + abs(adjusted - share)


def difference_margin(difference: float, samples: int | None) -> float:
    """At least so many samples are decided otherwise, and their count is Poisson's."""
    if not samples:
        return 0
    return _Z * math.sqrt(abs(difference) * samples + _UNSEEN_DISAGREEMENTS) / samples


def estimate_score(values: Sequence[float], samples: int | None) -> Estimate:
    return _estimate(values, score_margin(fmean(values), samples))


def estimate_difference(values: Sequence[float], samples: int | None) -> Estimate:
    return _estimate(values, difference_margin(fmean(values), samples))


def speedup_interval(speedup: float, each: Sequence[float]) -> tuple[float, float] | None:
    """Times vary by factors, so this is Student's interval on their logarithms."""
    if len(each) < 2:
        return None
    factor = math.exp(_seed_margin(stdev(map(math.log, each)), len(each)))
    return speedup / factor, speedup * factor


def seeds_to_settle(values: Sequence[float], samples: int | None, limit: float) -> int | None:
    """How many more it takes until the interval leaves out `limit`, if they vary as these did.

    None where no reasonable number would do.
    """
    if len(values) < 2:
        return 2  # to learn how they vary
    mean, spread = fmean(values), stdev(values)
    for count in range(len(values), _MOST_SEEDS + 1):
        margin = math.hypot(_seed_margin(spread, count), difference_margin(mean, samples))
        if margin <= abs(mean - limit):
            return count - len(values)
    return None


def seeds_to_settle_speed(speedup: float, each: Sequence[float]) -> int | None:
    """The same, until a worthwhile gain is surely one, or a smaller gain is surely too small."""
    if len(each) < 2:
        return 2
    distance = abs(math.log(speedup / (1 if speedup >= WORTHWHILE_SPEEDUP else WORTHWHILE_SPEEDUP)))
    spread, counts = stdev(map(math.log, each)), range(len(each), _MOST_SEEDS + 1)
    return next((n - len(each) for n in counts if _seed_margin(spread, n) < distance), None)


def _estimate(values: Sequence[float], of_the_set: float) -> Estimate:
    if len(values) < 2:
        return Estimate(mean=fmean(values), margin=None)
    margin = math.hypot(_seed_margin(stdev(values), len(values)), of_the_set)
    return Estimate(mean=fmean(values), margin=margin)


def _seed_margin(spread: float, count: int) -> float:
    return stdtrit(count - 1, 0.975) * spread / math.sqrt(count)
