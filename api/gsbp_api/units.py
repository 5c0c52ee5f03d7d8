"""How figures are spelled in tables."""

from collections.abc import Callable, Sequence

Spelling = Callable[[float], str]

ratio, milliseconds = "{:.1f}x".format, "{:,.1f} ms".format


def megabytes(count: float) -> str:
    return f"{count / 1e6:,.2f} MB"


def spell_seeds(seeds: Sequence[int]) -> str:
    return f"seed{'s' * (len(seeds) > 1)} {', '.join(map(str, seeds))}"


def cell(value: float | None, spell: Spelling) -> str:
    return "-" if value is None else spell(value)
