"""What the user asked for: checked, and spelled out for other ranks and for saved states."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from gsbp_ray.compression.method import GradientMethod
from gsbp_ray.script.job import ScriptJob
from gsbp_ray.spec.decisions import (
    AUTO,
    MAX_DELAY,
    MAX_EVERY,
    Decision,
    RoundPlan,
    parse_decisions,
    require_supported,
)
from gsbp_ray.spec.methods import DEFAULT_RATIO, MAX_RATIO, METHODS, facts_of, require_number


@dataclass(frozen=True)
class ExchangeSettings:
    """The method and its plan, as a script or a job gave them."""

    method: str | type[GradientMethod]
    ratio: float | Literal["auto"] | None
    seed: int
    workers_per_replica: int | None
    options: dict[str, Any]
    every: int | None = None
    delay: int | None = None
    decisions: Sequence[Mapping[str, Any]] | None = None

    @classmethod
    def of_script(cls, options: dict[str, Any], **arguments: Any) -> "ExchangeSettings":
        """What a script leaves out is its job's, or else the default."""
        given = ScriptJob.current().compression_for(options, **arguments)
        method, ratio, seed = given.pop("method"), given.pop("ratio", None), given.pop("seed")
        together = given.pop("workers_per_replica", None)
        # A user's own method may have options of these names.
        names = ("every", "delay", "decisions") if method in METHODS else ()
        timing = {name: given.pop(name, None) for name in names}
        return cls(method, ratio, seed, together, given, **timing)

    @property
    def name(self) -> str:
        return self.method if isinstance(self.method, str) else self.method.__qualname__

    @property
    def budget_ratio(self) -> float:
        """The ratio, where that is one number."""
        return DEFAULT_RATIO if self.ratio is None or self.ratio == AUTO else self.ratio

    @property
    def lowest_ratio(self) -> float:
        """That the run is bound to use."""
        return min((entry["ratio"] for entry in self.known_decisions() or []), default=MAX_RATIO)

    def given(self) -> dict[str, Any]:
        """As plain values, and without the decisions. None stands for the default."""
        names = "ratio", "seed", "workers_per_replica", "every", "delay"
        options = {name: _plain(value) for name, value in self.options.items()}
        own = {name: _plain(getattr(self, name)) for name in names}
        return {"method": self.name, **own, "options": options}

    def describe(self) -> list[str]:
        """Never fails, since the ranks compare this before they check it."""
        decisions = self.decisions and _without_reasons(self.decisions)
        return spell(with_defaults(self.given()) | {"decisions": decisions})

    def check(self) -> None:
        if self.ratio not in (None, AUTO):
            require_number("ratio", self.ratio, 1, MAX_RATIO, otherwise="'auto'")
        require_number("seed", self.seed, 0, 2**63 - 1, whole=True)
        if self.workers_per_replica is not None:
            require_number("workers_per_replica", self.workers_per_replica, 1, 2**20, whole=True)
        if self.every is not None:
            require_number("every", self.every, 1, MAX_EVERY, whole=True)
        if self.delay is not None:
            require_number("delay", self.delay, 0, MAX_DELAY, whole=True)
        require_supported(self.name, self.ratio, self.every, self.delay)
        self.known_decisions()

    def known_decisions(self) -> list[Decision] | None:
        """None where they are to be made during the run."""
        if self.decisions is not None:
            return parse_decisions(self.decisions, self.ratio, self.every, self.delay)
        if self.ratio == AUTO:
            return None
        plan = RoundPlan(float(self.budget_ratio), self.every or 1, self.delay or 0)
        return [plan.from_step(1, "As asked for.")]


def with_defaults(given: Mapping[str, Any]) -> dict[str, Any]:
    """What `ExchangeSettings.given` returned, in one flat mapping with today's defaults."""
    values = dict(given)
    options = values.pop("options")
    defaults = {"ratio": DEFAULT_RATIO} | (
        {} if values["ratio"] == AUTO else {"every": 1, "delay": 0}
    )
    values |= {name: value for name, value in defaults.items() if values[name] is None}
    usual = dataclasses.asdict(facts_of(values["method"]).options())
    return values | dict(sorted((usual | options).items()))


def spell(values: Mapping[str, Any]) -> list[str]:
    return [f"{name}={_spell(value)}" for name, value in values.items()]


def _plain(value: Any) -> Any:
    """A user's own method may take options of any type."""
    if isinstance(value, float):
        return float(value)
    return value if type(value) in (bool, int, str, type(None)) else repr(value)


def _without_reasons(decisions: Any) -> Any:
    if not isinstance(decisions, Sequence) or not all(isinstance(d, Mapping) for d in decisions):
        return decisions  # `check` refuses it
    keys = "step", *RoundPlan._fields
    return ["/".join(_spell(d.get(key)) for key in keys if key in d) for d in decisions]


def _spell(value: Any) -> str:
    """100 and 100.0 are the same setting."""
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)
