"""How a hub's run is doing: live in a terminal, and as plain lines in a log."""

import math
import sys
import time
from typing import Self

from rich.console import Console, Group
from rich.live import Live
from rich.table import Column, Table

from gsbp_ray.runs.store.hub_folder import HubStatus, SiteStatus

_LOG_EVERY_S = 10
_HEADINGS = "State", "Steps", "Step", "Loss", "Round trip", "Link", "Share"


class StatusDisplay:
    """On stderr, since stdout has only the join code."""

    def __init__(self, least_sites: int) -> None:
        console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        self._live = Live(console=console, auto_refresh=False, redirect_stdout=False)
        self._least_sites, self._is_live = least_sites, console.is_terminal
        self._logged_at, self._logged = -math.inf, list[str]()

    def __enter__(self) -> Self:
        if self._is_live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._is_live:
            self._live.stop()

    def show(self, status: HubStatus) -> None:
        if self._is_live:
            self._live.update(
                Group(headline(status, self._least_sites), _table(status)), refresh=True
            )
            return
        lines, now = as_lines(status, self._least_sites), time.monotonic()
        is_due = now - self._logged_at > _LOG_EVERY_S or status.state == "finished"
        if is_due and lines != self._logged:
            self._logged_at, self._logged = now, lines
            stamp = time.strftime("%Y-%m-%d %H:%M:%S")
            print(*(f"{stamp} {line}" for line in lines), sep="\n", file=sys.stderr, flush=True)


def headline(status: HubStatus, least_sites: int | None = None) -> str:
    here = sum(site.state in ("waiting", "catching up", "training") for site in status.sites)
    if status.state == "waiting":
        return f"Waiting for sites: {here}{f' of {least_sites}' if least_sites else ''} here."
    loss = "" if status.loss is None else f", loss {status.loss:.4g}"
    sites = f"{here or 'no'} site{'s' * (here != 1)}"
    return f"Step {status.step:,}{loss}, {'finished' if status.state == 'finished' else sites}."


def as_lines(status: HubStatus, least_sites: int | None = None) -> list[str]:
    lines = [headline(status, least_sites)]
    for site in status.sites:
        state, *figures = _cells(site)
        named = [f"{h.lower()} {f}" for h, f in zip(_HEADINGS[1:], figures, strict=True) if f]
        lines.append(f"  Site {_name(site, status)}: {', '.join([state, *named])}")
    return lines


def _table(status: HubStatus) -> Table:
    figures = (Column(heading, justify="right") for heading in _HEADINGS[1:])
    table = Table("Site", _HEADINGS[0], *figures, box=None)
    for site in status.sites:
        table.add_row(_name(site, status), *_cells(site))
    return table


def _name(site: SiteStatus, status: HubStatus) -> str:
    name = "".join(each if each.isprintable() else "?" for each in site.name)
    if sum(other.name == site.name for other in status.sites) > 1 and site.process:
        name += f" at {site.address}, process {site.process}"
    return f"{site.site} ({name})"


def _cells(site: SiteStatus) -> list[str]:
    figures = [
        ("{:,}", site.steps or None),
        ("{:,.0f} ms", site.step_ms),
        ("{:.4g}", site.loss),
        ("{:,.1f} ms", site.ping_ms),
        ("over {:,.1f} Mbit/s", site.link_mbit_s),  # a small payload cannot fill a link
        ("{:.0%}", site.share or None),
    ]
    return [site.state, *("" if value is None else form.format(value) for form, value in figures)]
