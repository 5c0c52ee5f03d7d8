"""The ratio, the period and the delay of an exchange, which `ratio="auto"` changes during a run."""

from collections.abc import Iterable, Mapping
from itertools import pairwise
from typing import Any, Final, NamedTuple, TypedDict

from gsbp_ray.errors import SetupError
from gsbp_ray.spec.methods import MAX_RATIO, facts_of, require_number

AUTO: Final = "auto"
MAX_EVERY, MAX_DELAY = 1000, 8


class RoundPlan(NamedTuple):
    """A round starts every `every` steps, with as many steps' bytes, and lands `delay` later."""

    ratio: float
    every: int = 1
    delay: int = 0

    @classmethod
    def of(cls, decision: Mapping[str, Any]) -> "RoundPlan":
        return cls(decision["ratio"], decision["every"], decision["delay"])

    @property
    def in_flight(self) -> int:
        """The most rounds that are on their way at once."""
        return max(-(-self.delay // self.every), 1)

    def from_step(self, step: int, reason: str) -> "Decision":
        ratio, every, delay = self
        return Decision(step=step, ratio=ratio, every=every, delay=delay, reason=reason)

    def __str__(self) -> str:
        period = f" every {self.every} steps" if self.every > 1 else ""
        delay = f"a delay of {self.delay}" if self.delay else "no delay"
        return f"{self.ratio:g}x{period} with {delay}"


class Decision(TypedDict):
    """Plain data, so that it goes into JSON and into checkpoints as it is."""

    step: int  # the first that it applies to, counted from 1
    ratio: float
    every: int
    delay: int
    reason: str


def require_supported(
    method: object, ratio: object = None, every: int | None = None, delay: int | None = None
) -> None:
    """Refuse `auto`, a period and a delay for a method that has none of them."""
    asked = {
        "choose its own ratio": ratio == AUTO,
        "exchange every few steps on request": every not in (None, 1),
        "delay its exchange": delay,
    }
    for what, is_asked in asked.items():
        if is_asked and not facts_of(method).takes_plan:
            raise SetupError(f"{method} cannot {what}: only gsbp can")


def parse_decisions(
    given: Iterable[Mapping[str, Any]], ratio: object, every: int | None, delay: int | None
) -> list[Decision]:
    """Check a list that is to be replayed, under the settings that came with it."""
    if ratio != AUTO:
        raise SetupError("decisions are replayed only where the ratio is auto")
    try:
        plans = [(entry["step"], RoundPlan.of({"every": 1, **entry})) for entry in given]
    except (KeyError, TypeError) as error:
        raise SetupError(
            "decisions must be a list of mappings, each with a step, a ratio and a delay"
        ) from error
    for step, plan in plans:
        require_number("a decision's step", step, 1, 1e9, whole=True)
        require_number("a decision's ratio", plan.ratio, 1, MAX_RATIO)
        require_number("a decision's every", plan.every, 1, MAX_EVERY, whole=True)
        require_number("a decision's delay", plan.delay, 0, MAX_DELAY, whole=True)
        for name, fixed, decided in ("every", every, plan.every), ("delay", delay, plan.delay):
            if fixed not in (None, decided):
                raise SetupError(f"a decision's {name} is {decided}, but {name} is {fixed}")
    steps = [step for step, _ in plans]
    if steps[:1] != [1] or any(earlier >= later for earlier, later in pairwise(steps)):
        raise SetupError("the decisions' steps must start at 1, and rise")
    return [
        plan._replace(ratio=float(plan.ratio)).from_step(step, "Replayed as given.")
        for step, plan in plans
    ]
