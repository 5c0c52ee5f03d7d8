"""The figures that an evaluation gives, each with its direction."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class ScoreKind:
    name: str
    title: str  # as it stands in the middle of a sentence
    higher_is_better: bool
    is_share: bool = False  # from 0 to 1, and shown in percent
    unit: str = ""  # of a difference
    has_any_scale: bool = False  # as a script's own

    def gain(self, change: float) -> float:
        """Positive where the change is for the better."""
        return change if self.higher_is_better else -change

    def spell(self, value: float) -> str:
        return (
            f"{value:.1%}"
            if self.is_share
            else f"{value:,{'.5g' if self.has_any_scale else '.3f'}}"
        )

    def spell_amount(self, value: float, sign: str = "") -> str:
        """A difference or a margin, in `unit`."""
        digits = ".1f" if self.is_share else ".3g" if self.has_any_scale else ".3f"
        return f"{100 * value if self.is_share else value:{sign}{digits}}"

    def with_unit(self, amount: str) -> str:
        return f"{amount} {self.unit}".rstrip()

    @property
    def heading(self) -> str:
        return (
            self.title.capitalize()
            if self.title.islower() and not self.has_any_scale
            else self.title
        )


def share(name: str, title: str) -> ScoreKind:
    return ScoreKind(name, title, higher_is_better=True, is_share=True, unit="points")


def spell_scores(kinds: Mapping[str, ScoreKind], scores: Mapping[str, float]) -> str:
    return ", ".join(f"{kinds[name].title} {kinds[name].spell(v)}" for name, v in scores.items())
