"""The tables of the race."""

import math

from benchmarks.race import finals
from benchmarks.race.contenders import AUTO, RACES, RACING, VARIANTS
from benchmarks.race.tuning import tuned
from benchmarks.saved import Results, Rows
from benchmarks.training import Options
from gsbp_ray.spec.decisions import RoundPlan

_SPELLED = {"method", "precision", "rank"}  # by a contender's name, or in the text
_LIMIT = "*The limit*"


def arrivals(model: str, _: Results) -> Rows:
    race = RACES[model]
    seconds = {link: {n: _arrival(model, n, link) for n in race.entrants} for link in race.links}
    yield [race.title, "Steps", *race.links]
    limits = {link: finals.limit_s(model, link) for link in race.links}
    yield [_LIMIT, str(race.workload.steps), *(f"*{limit:.1f}*" for limit in limits.values())]
    for name in in_order(race.entrants):
        needed = {finals.steps_to_target(model, name, link) or math.inf for link in race.links}
        steps = " to ".join(dict.fromkeys(_spell(f(needed), ",.0f") for f in (min, max)))
        yield [name, steps, *(_spell_arrival(column, name) for column in seconds.values())]
    rivals = [name for name in race.entrants if not name.startswith("gsbp")]
    others = {
        "Dense": {link: column["dense"] for link, column in seconds.items()},
        "The best rival": {link: min(map(column.get, rivals)) for link, column in seconds.items()},
    }
    for title, times in others.items():
        ratios = (f"{times[link] / seconds[link][AUTO]:.2f}" for link in race.links)
        yield [f"{title} over `auto`", "", *ratios]


def settings(timings: Results) -> Rows:
    yield ["Method", *(race.title for race in RACES.values())]
    for name in RACING:
        raced = {model: name in race.entrants for model, race in RACES.items()}
        yield [name, *(spell_settings(tuned(m, name)) if raced[m] else "" for m in RACES)]
    for link in RACES["transformer"].links:
        timed = (timings.get(f"{model}/{link}") for model in RACES)
        plans = (str(RoundPlan.of(t[AUTO]["decisions"][-1])) if t else "" for t in timed)
        yield [f"`auto` at {link}", *plans]


def in_order(names: tuple[str, ...]) -> list[str]:
    """Each variant follows its method."""
    return sorted(names, key=lambda name: list(RACING).index(base_of(name)))


def base_of(name: str) -> str:
    return VARIANTS[name][0] if name in VARIANTS else name


def spell_settings(options: Options) -> str:
    return ", ".join(f"{key} {value:g}" for key, value in options.items() if key not in _SPELLED)


def _arrival(model: str, name: str, link: str) -> float:
    needed = finals.steps_to_target(model, name, link)
    return finals.seconds_for(model, name, link, needed) if needed else math.inf


def _spell_arrival(seconds: dict[str, float], name: str) -> str:
    spelled = _spell(seconds[name], ".1f")
    return f"**{spelled}**" if seconds[name] == min(seconds.values()) else spelled


def _spell(number: float, form: str) -> str:
    return format(number, form) if math.isfinite(number) else "not reached"
