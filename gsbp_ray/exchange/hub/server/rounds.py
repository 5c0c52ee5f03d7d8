"""Turns the sites' answers, edits and final weights into entries."""

import math
from collections.abc import Callable, Mapping
from itertools import combinations
from typing import Any, NamedTuple

import safetensors.torch
import torch
from msgspec.structs import replace
from torch import Tensor

from gsbp_ray.compression.replica.parameters import distance
from gsbp_ray.compression.sync.weights import RARE_EDIT_STEPS
from gsbp_ray.exchange.hub.protocol import messages as m
from gsbp_ray.exchange.hub.protocol.messages import Parcel
from gsbp_ray.exchange.hub.server.ledger import Ledger
from gsbp_ray.exchange.hub.server.reduction import (
    FinalWeights,
    Outliers,
    are_copies,
    exact_mean,
    size_of,
)
from gsbp_ray.exchange.hub.server.sites import Site, Sites
from gsbp_ray.exchange.hub.state import Tensors, rule_of, sizes_of, weights_in

CHECKSUM_EVERY = 100
# Where no site has its full batch any more, this lets all of them grow.
_ROOM_TO_GROW = 1.3
_SITES_COMPARED = 16
_LEAST_SPEED = 0.01
NON_FINITE = m.Refusal(
    "non-finite",
    "this site's weights hold inf or NaN, so the run goes on without it. Start it again to rejoin "
    "with the run's weights; if that happens to all sites, a lower learning rate usually helps.",
)


class Given(NamedTuple):
    """An answer to a round."""

    report: m.Report
    records: Tensor | None


class Rounds:
    def __init__(
        self, ledger: Ledger, sites: Sites, refuse: Callable[[Site, m.Refusal], None]
    ) -> None:
        self._ledger, self._sites, self._refuse = ledger, sites, refuse
        self._outliers = Outliers()

    def close(self, answers: Mapping[int, Given]) -> Parcel:
        """The oldest open round."""
        ledger, sites = self._ledger, self._sites
        (plan, drawn, _), *later = ledger.draws.open.values()
        given = {life: a.records for life, a in answers.items() if a.records is not None}
        sizes = {life: size_of(records) for life, records in given.items()}
        rate = max((rate for a in answers.values() for rate in a.report.rates), default=0)
        unfit = self._refuse_unfit(sizes, rate)
        if not self._outliers.has_seen_any:
            unfit |= self._refuse_copies(
                {life: r for life, r in given.items() if life not in unfit}
            )
        reports = {life: a.report for life, a in answers.items() if life not in unfit}
        parts = [life for life in given if life in reports]
        if parts:
            self._outliers.remember(max(sizes[life] for life in parts), rate)

        total = 0.0
        for life, report in reports.items():
            site = sites.by_life[life]
            sites.samples[site.record.site] += report.weight * site.count_steps(report, plan.every)
            sites.rounds[site.record.site] += 1
            # A residual grows with the steps behind it, so speeds count only in the divisor.
            total += report.weight * min(site.speed, 1)
        total = max([total, *(reports[life].weight for life in parts)])
        progress = self._progress_after(reports)
        rule = rule_of(ledger.setup, plan, progress)
        terms = [
            (given[life], reports[life].weight * sites.by_life[life].trust(progress.pace_s) / total)
            for life in parts
        ]
        mean = ledger.reducer.mean(drawn, terms, rule.bits)

        if reports:
            codec_s = min(r.codec_s for r in reports.values())
            worst = max((sites.by_life[life] for life in reports), key=lambda site: site.trip_s)
            ledger.planner.measure(
                plan, progress.pace_s, codec_s, worst.report.ping_s, worst.trip_s
            )
        decision: Any = ledger.planner.review(progress.step)
        ledger.planner.decisions.extend([decision] if decision else [])
        opens = ledger.planner.to_open([each.plan for each in later], progress.step)
        checksum = None if ledger.number % CHECKSUM_EVERY else ledger.weights.checksum()
        entry = m.Entry(ledger.number + 1, "round", progress, parts, opens, checksum, decision)
        return Parcel(entry, mean.numpy().tobytes())

    def edit(self, site: Site, step: int, body: bytes) -> Parcel | None:
        """None where another site has made this edit, or a later one."""
        earlier = self._ledger.progress
        if step <= earlier.edited_at:
            return None
        if not all(
            t.isfinite().all() for t in weights_in(read_weights(body, self._ledger.setup)).values()
        ):
            self._refuse(site, NON_FINITE)
            return None
        is_habit = earlier.edited_at > 0 and step - earlier.edited_at < RARE_EDIT_STEPS
        progress = replace(earlier, edited_at=step, amplifies=earlier.amplifies and not is_habit)
        return Parcel(m.Entry(self._ledger.number + 1, "edit", progress, [site.life], []), body)

    def end(self, answers: Mapping[int, tuple[Tensors, list[int]]]) -> Parcel | None:
        """None if no site has weights to give."""
        shared, sizes = self._ledger.weights.tensors, {}
        for life, (tensors, edited) in answers.items():
            weights = weights_in(tensors)
            gaps = torch.stack([distance(shared[i], w) for i, w in weights.items()])
            unedited = gaps * torch.tensor([i not in edited for i in weights])
            sizes[life] = float(unedited.norm()) / math.sqrt(sum(map(len, shared)))
        unfit = self._refuse_unfit(sizes, max(self._ledger.progress.rates))
        sites = [self._sites.by_life[life] for life in answers if life not in unfit]
        if not sites:
            return None
        sites.sort(key=lambda site: (-site.report.steps, site.life))
        weighed = [
            FinalWeights(
                *answers[site.life], site.report.weight * min(max(site.speed, _LEAST_SPEED), 1)
            )
            for site in sites
        ]
        earlier = self._ledger.progress
        progress = replace(earlier, step=max(earlier.step, sites[0].report.steps))
        entry = m.Entry(self._ledger.number + 1, "final", progress, [s.life for s in sites], [])
        return Parcel(entry, safetensors.torch.save(exact_mean(weighed)))

    def _progress_after(self, reports: Mapping[int, m.Report]) -> m.Progress:
        earlier, members = self._ledger.progress, self._sites.members().values()
        leader = max(reports.values(), key=lambda report: report.steps, default=None)
        if leader and leader.steps > earlier.step:
            earlier = replace(
                earlier,
                step=leader.steps,
                rates=leader.rates,
                peak_rate=max(earlier.peak_rate, *leader.rates),
            )
        timed = [report for report in reports.values() if report.step_s]
        full = [report.step_s for report in timed if report.has_full_batch]
        return replace(
            earlier,
            edited_at=max(earlier.edited_at, 0),
            sites=len(members),
            pace_s=min(
                full or [_ROOM_TO_GROW * report.step_s for report in timed], default=earlier.pace_s
            ),
            trip_s=max((site.trip_s for site in members), default=0),
        )

    def _refuse_unfit(self, sizes: Mapping[int, float], rate: float) -> set[int]:
        refusals = {life: NON_FINITE for life, size in sizes.items() if not math.isfinite(size)}
        finite = {life: size for life, size in sizes.items() if life not in refusals}
        has_company = len(self._sites.members()) > 1
        for life, factor in self._outliers.among(finite, rate, has_company).items():
            refusals[life] = m.Refusal(
                "exchange",
                f"this site's update is {factor:,.0f} times as large as the other sites', so the "
                "run goes on without it. Check its data and loss, and start it again to rejoin.",
            )
        for life, refusal in refusals.items():
            self._refuse(self._sites.by_life[life], refusal)
        return set(refusals)

    def _refuse_copies(self, given: Mapping[int, Tensor]) -> set[int]:
        """In the first round that moves anything, all sites have stepped from the same weights."""
        pairs = combinations(sorted(given)[:_SITES_COMPARED], 2)
        twins = {
            life: other
            for pair in pairs
            if are_copies(*map(given.__getitem__, pair))
            for life, other in (pair, pair[::-1])
        }
        for life, other in twins.items():
            reason = (
                f"this site trains on the same batches as {self._sites.by_life[other]}, which "
                "gains nothing. Pass your DataLoader through gsbp_ray.site_loader(loader), or seed "
                "your sampler with optimizer.site."
            )
            self._refuse(self._sites.by_life[life], m.Refusal("setup", reason))
        return set(twins)


def read_weights(body: bytes, setup: m.RunSetup, whole: bool = False) -> Tensors:
    """Raises `ValueError` unless they fit the run's model."""
    try:
        tensors = safetensors.torch.load(body)
    except safetensors.SafetensorError as error:
        raise ValueError(str(error)) from error
    found = {index: (t.dtype, t.shape) for index, t in weights_in(tensors).items()}
    expected = {i: (torch.float32, (size,)) for i, size in enumerate(sizes_of(setup))}
    if not found.items() <= expected.items() or (whole and found != expected):
        raise ValueError("its weights do not fit the run's model")
    return tensors
