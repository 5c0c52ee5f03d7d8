"""The ratio and the delay of an exchange, which `ratio="auto"` changes during a run."""

from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any, Final, TypedDict

from gsbp_ray.errors import SetupError
from gsbp_ray.spec.methods import MAX_RATIO, facts_of, require_number

AUTO: Final = "auto"
MAX_DELAY = 4


class Decision(TypedDict):
    """Plain data, so that it goes into JSON and into checkpoints as it is."""

    step: int  # the first that it applies to, counted from 1
    ratio: float
    delay: int
    reason: str


def require_supported(method: object, ratio: object = None, delay: int | None = None) -> None:
    """Refuse `auto` and a delay for a method that has neither."""
    if (ratio == AUTO or delay) and not facts_of(method).takes_delay:
        asked = "choose its own ratio" if ratio == AUTO else "delay its exchange"
        raise SetupError(f"{method} cannot {asked}: only gsbp can")


def parse_decisions(
    given: Iterable[Mapping[str, Any]], ratio: object, delay: int | None
) -> list[Decision]:
    """Check a list that is to be replayed, under the `ratio` and `delay` that came with it."""
    if ratio != AUTO:
        raise SetupError("decisions are replayed only where the ratio is auto")
    try:
        decisions = [
            Decision(step=entry["step"], ratio=entry["ratio"], delay=entry["delay"], reason="")
            for entry in given
        ]
    except (KeyError, TypeError) as error:
        raise SetupError(
            "decisions must be a list of mappings, each with a step, a ratio and a delay"
        ) from error
    for decision in decisions:
        require_number("a decision's step", decision["step"], 1, 1e9, whole=True)
        require_number("a decision's ratio", decision["ratio"], 1, MAX_RATIO)
        require_number("a decision's delay", decision["delay"], 0, MAX_DELAY, whole=True)
        if delay not in (None, decision["delay"]):
            raise SetupError(f"a decision's delay is {decision['delay']}, but delay is {delay}")
        decision["ratio"], decision["reason"] = float(decision["ratio"]), "Replayed as given."
    steps = [decision["step"] for decision in decisions]
    if steps[:1] != [1] or any(earlier >= later for earlier, later in pairwise(steps)):
        raise SetupError("the decisions' steps must start at 1, and rise")
    return decisions


def spell_setting(ratio: float, delay: int) -> str:
    return f"{ratio:g}x with {f'a delay of {delay}' if delay else 'no delay'}"
