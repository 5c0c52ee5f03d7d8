"""How figures are spelled in tables."""

from collections.abc import Callable

Spelling = Callable[[float], str]

ratio, milliseconds = "{:.1f}x".format, "{:,.1f} ms".format


def megabytes(count: float) -> str:
    return f"{count / 1e6:,.2f} MB"


def cell(value: float | None, spell: Spelling) -> str:
    return "-" if value is None else spell(value)
