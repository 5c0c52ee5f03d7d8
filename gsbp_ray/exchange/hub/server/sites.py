"""What a hub knows of each site."""

import statistics
from collections import Counter, deque
from dataclasses import dataclass, field
from itertools import count

from gsbp_ray.exchange.hub.pacing import IN_STEP
from gsbp_ray.exchange.hub.protocol import messages as m
from gsbp_ray.exchange.hub.server.admission import Chase
from gsbp_ray.runs.store.hub_folder import HubFolder, Incarnation, SiteState, SiteStatus
from gsbp_ray.spec.sites import REMOVED

_SPEED_MEMORY = 0.8


@dataclass
class Site:
    """A site in one incarnation."""

    record: Incarnation
    peer: bytes | None = None  # its connection, while it has one
    state: SiteState = "absent"
    is_host: bool = False
    heard_at: float = 0
    known: dict[str, int] = field(default_factory=dict)  # the checksums of its first weights
    # The last entry that was sent to it, None before a snapshot; and the last that it confirmed.
    sent: int | None = None
    seen: int = 0
    report: m.Report = field(default_factory=m.Report)
    # Its steps, as a share of those that a round has.
    speed: float = 0
    counted_steps: int | None = None
    trips: deque[float] = field(default_factory=lambda: deque(maxlen=5))
    payload_bytes: int = 0
    chase: Chase | None = None
    first_gradients: list[list[float]] | None = None
    loss: float | None = None
    address: str | None = None
    process: int | None = None

    @property
    def incarnation(self) -> int:
        return self.record.incarnation

    @property
    def trip_s(self) -> float:
        return statistics.median_low(self.trips) if self.trips else 0

    def root_of_speed(self, pace_s: float) -> float:
        """Of its speed over the fastest site's, by its steps or else by its clock."""
        step_s = self.report.step_s
        return min(max(self.speed, IN_STEP * pace_s / step_s), 1) ** 0.5 if step_s else 1

    def count_steps(self, report: m.Report, every: int) -> int:
        """Those since its last round. A resumed site's count may jump."""
        earlier = self.counted_steps
        taken = (
            every * self.speed
            if earlier is None
            else min(max(report.steps - earlier, 0), 2 * every)
        )
        self.counted_steps = report.steps
        self.speed += (1 - _SPEED_MEMORY) * (taken / every - self.speed)
        return round(taken)

    def __str__(self) -> str:
        return f"site {self.record.site} ({self.record.name!r})"


class Sites:
    """All that have ever joined a run."""

    def __init__(self, folder: HubFolder) -> None:
        self._folder = folder
        self.by_incarnation = {
            incarnation.incarnation: Site(incarnation) for incarnation in folder.read_incarnations()
        }
        self.samples: Counter[int] = Counter()
        self.rounds: Counter[int] = Counter()
        self.absences: Counter[int] = Counter()

    def connected(self) -> list[Site]:
        return [site for site in self.by_incarnation.values() if site.peer]

    def members(self) -> dict[int, Site]:
        """Those that rounds wait for, by their incarnations."""
        return {
            incarnation: site
            for incarnation, site in self.by_incarnation.items()
            if site.state == "training"
        }

    def latest(self) -> dict[int, Site]:
        """By their numbers."""
        return {site.record.site: site for site in self.by_incarnation.values()}

    def with_token(self, token: str) -> Site | None:
        return next((s for s in self.by_incarnation.values() if s.record.token == token), None)

    def add(self, token: str, name: str, own_number: int | None) -> Site:
        """One that is started again takes its earlier number, and so its samples."""
        latest = self.latest()
        free = [n for n, site in latest.items() if site.record.name == name and not site.peer]
        number = min(free, default=next(n for n in count() if n not in latest))
        if own_number is not None and own_number not in latest:  # the hub has lost its record
            number = own_number
        incarnation = Incarnation(
            incarnation=len(self.by_incarnation), site=number, name=name, token=token
        )
        self.by_incarnation[incarnation.incarnation] = site = Site(incarnation)
        self.save()
        return site

    def save(self) -> None:
        self._folder.write_incarnations([site.record for site in self.by_incarnation.values()])

    def statuses(self) -> list[SiteStatus]:
        return [self._status(site) for _, site in sorted(self.latest().items())]

    def _status(self, site: Site) -> SiteStatus:
        number, report, refusal = site.record.site, site.report, site.record.refusal
        transfer_s = site.trip_s - report.ping_s
        return SiteStatus(
            site=number,
            name=site.record.name,
            state=("removed" if refusal == REMOVED else "refused") if refusal else site.state,
            is_host=site.is_host,
            address=site.address,
            process=site.process,
            loss=site.loss,
            reason=refusal,
            steps=report.steps,
            step_ms=1000 * report.step_s or None,
            batch=report.weight if report.steps else None,
            ping_ms=1000 * report.ping_s or None,
            link_mbit_s=16e-6 * site.payload_bytes / transfer_s or None if transfer_s > 0 else None,
            share=self.samples[number] / (self.samples.total() or 1),
            rounds=self.rounds[number],
            absences=self.absences[number],
        )
