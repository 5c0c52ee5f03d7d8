"""What the user asked for: checked, and spelled out for other ranks and for saved states."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from gsbp_ray.compression.method import GradientMethod
from gsbp_ray.spec.decisions import AUTO, MAX_DELAY, Decision, parse_decisions, require_supported
from gsbp_ray.spec.methods import DEFAULT_RATIO, MAX_RATIO, METHODS, facts_of, require_number

# A setting is spelled out only where it differs from these, unless the first release had it. So
# adding one, here, leaves the identity of every saved state as it was.
_LATER_DEFAULTS = {"shared_momentum": True, "delay": None, "decisions": None}


@dataclass(frozen=True)
class Settings:
    method: str | type[GradientMethod]
    ratio: float | Literal["auto"] | None
    seed: int
    workers_per_replica: int | None
    options: dict[str, Any]
    delay: int | None = None
    decisions: Sequence[Mapping[str, Any]] | None = None

    @property
    def name(self) -> str:
        return self.method if isinstance(self.method, str) else self.method.__qualname__

    @property
    def budget_ratio(self) -> float:
        """The ratio, where that is one number."""
        return DEFAULT_RATIO if self.ratio is None or self.ratio == AUTO else self.ratio

    def describe(self) -> list[str]:
        """Never fails, since the ranks compare this before they check it."""
        ratio = DEFAULT_RATIO if self.ratio is None else self.ratio
        values: dict[str, Any] = {"method": self.name, "ratio": ratio, "seed": self.seed}
        values["workers_per_replica"] = self.workers_per_replica
        if self.method not in METHODS:
            values |= dict(sorted(self.options.items()))
        else:
            values |= dataclasses.asdict(facts_of(self.method).options()) | self.options
            values["delay"] = self.delay if self.ratio == AUTO else self.delay or None
            values["decisions"] = self.decisions and _without_reasons(self.decisions)
            for name, default in _LATER_DEFAULTS.items():
                if values.get(name, default) is default:
                    values.pop(name, None)
        return [f"{name}={_spell(value)}" for name, value in values.items()]

    def check(self) -> None:
        if self.ratio not in (None, AUTO):
            require_number("ratio", self.ratio, 1, MAX_RATIO, otherwise="'auto'")
        require_number("seed", self.seed, 0, 2**63 - 1, whole=True)
        if self.workers_per_replica is not None:
            require_number("workers_per_replica", self.workers_per_replica, 1, 2**20, whole=True)
        if self.delay is not None:
            require_number("delay", self.delay, 0, MAX_DELAY, whole=True)
        require_supported(self.name, self.ratio, self.delay)
        self.known_decisions()

    def known_decisions(self) -> list[Decision] | None:
        """None where they are to be made during the run."""
        if self.decisions is not None:
            return parse_decisions(self.decisions, self.ratio, self.delay)
        if self.ratio == AUTO:
            return None
        ratio, delay = float(self.budget_ratio), self.delay or 0
        return [Decision(step=1, ratio=ratio, delay=delay, reason="As asked for.")]


def _without_reasons(decisions: Any) -> Any:
    if not isinstance(decisions, Sequence) or not all(isinstance(d, Mapping) for d in decisions):
        return decisions  # `check` refuses it
    return ["/".join(_spell(d.get(key)) for key in ("step", "ratio", "delay")) for d in decisions]


def _spell(value: Any) -> str:
    """100 and 100.0 are the same setting."""
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value)
