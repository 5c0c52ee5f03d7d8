"""Turns the sites' answers, edits, new tensors and final weights into entries."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from gsbp_ray.compression.gsbp.data_check import Survey
from gsbp_ray.compression.replica.edits import is_habit
from gsbp_ray.compression.replica.parameters import DTYPES, distance
from gsbp_ray.exchange.hub.protocol import messages as m
from gsbp_ray.exchange.hub.protocol.messages import Parcel
from gsbp_ray.exchange.hub.server.fitness import Outliers, are_copies, harmless_size, size_of
from gsbp_ray.exchange.hub.server.ledger import Ledger
from gsbp_ray.exchange.hub.server.reduction import FinalWeights, exact_mean
from gsbp_ray.exchange.hub.server.sites import Site, Sites
from gsbp_ray.exchange.hub.server.surveys import Surveys
from gsbp_ray.exchange.hub.state import (
    Tensors,
    checksum_of,
    name_weights,
    plan_of,
    sizes_of,
    weights_in,
)
from gsbp_ray.records.file_bytes import Content
from gsbp_ray.transport.tensor_files import LazyTensors, joined, pack, unpack

CHECKSUM_EVERY = 100
# Where no site has its full batch any more, this lets all of them grow.
_ROOM_TO_GROW = 1.3
_LEAST_SPEED, _LEAST_ROOT = 0.01, 0.35
NON_FINITE = m.Refusal(
    "non-finite",
    "this site's weights hold inf or NaN, so the run goes on without it. Start it again to rejoin "
    "with the run's weights; if that happens to all sites, a lower learning rate usually helps.",
)


class Contribution(NamedTuple):
    """An answer to a round."""

    report: m.Report
    records: Tensor | None


class Rounds:
    """Makes each next entry of a ledger. Sites are known by their incarnations."""

    def __init__(
        self, ledger: Ledger, sites: Sites, refuse: Callable[[Site, m.Refusal], None]
    ) -> None:
        self._ledger, self._sites, self._refuse = ledger, sites, refuse
        self._outliers, self.surveys = Outliers(), Surveys(ledger)

    def close(self, answers: Mapping[int, Contribution]) -> Parcel:
        """The oldest open round."""
        ledger, sites = self._ledger, self._sites
        (plan, draw), *later = ledger.rounds.values()
        answers = dict(
            sorted(answers.items(), key=lambda each: sites.by_incarnation[each[0]].record.site)
        )
        given = {
            incarnation: a.records for incarnation, a in answers.items() if a.records is not None
        }
        sizes = {incarnation: size_of(records) for incarnation, records in given.items()}
        rate = max((rate for a in answers.values() for rate in a.report.rates), default=0)
        unfit = self._refuse_unfit(sizes, rate)
        reports = {
            incarnation: a.report for incarnation, a in answers.items() if incarnation not in unfit
        }
        parts = [incarnation for incarnation in given if incarnation in reports]
        if parts:
            self._outliers.remember(max(sizes[incarnation] for incarnation in parts), rate)

        for incarnation, report in reports.items():
            site = sites.by_incarnation[incarnation]
            sites.samples[site.record.site] += report.weight * site.count_steps(report, plan.every)
            sites.rounds[site.record.site] += 1
        progress = self.surveys.with_members(self._progress_after(reports), sites.members())
        shares, weights = self._shares(reports, parts, progress)
        if parts and max(len(sites.members()), len(parts)) <= 2:
            # Each gets the other's records for the same bytes, and nothing is rounded again.
            records = torch.cat([given[incarnation] for incarnation in parts])
        else:
            terms = [
                (given[incarnation], share)
                for incarnation, share in zip(parts, shares, strict=True)
            ]
            bits = ledger.shared.rule.bits_at(plan_of(plan))
            records, shares = ledger.reducer.mean(draw.blocks, terms, bits), []

        if reports:
            codec_s = min(r.codec_s for r in reports.values())
            worst = max(
                (sites.by_incarnation[incarnation] for incarnation in reports),
                key=lambda site: site.trip_s,
            )
            ledger.plans.measure(plan, progress.pace_s, codec_s, worst.report.ping_s, worst.trip_s)
        decision: Any = ledger.plans.review(progress.step)
        opens = ledger.plans.to_open([each.plan for each in later], progress.step)
        checksum = None if ledger.rounds.closed % CHECKSUM_EVERY else checksum_of(ledger.shared)
        entry = m.Entry(ledger.number + 1, "round", progress, parts, opens, checksum, decision)
        return Parcel(replace(entry, shares=shares, weights=weights), bytearray(records.numpy()))

    def edit(self, site: Site, step: int, body: Content) -> Parcel | None:
        """None where another site has made this edit, or a later one."""
        earlier = self._ledger.progress
        if step <= earlier.edited_at:
            return None
        if not self._are_finite(site, weights_in(read_weights(body, self._ledger.run))):
            return None
        uses_gain = earlier.uses_gain and not is_habit(step, max(earlier.edited_at, 0) or None)
        progress = replace(earlier, edited_at=step, uses_gain=uses_gain)
        return Parcel(
            m.Entry(self._ledger.number + 1, "edit", progress, [site.incarnation], []), body
        )

    def grow(self, site: Site, trained: m.RunDescription, body: Content) -> Parcel | None:
        """The run gains those of a site's tensors that it lacks. None if there are none."""
        ledger, run = self._ledger, self._ledger.run
        weights = weights_in(read_weights(body, trained))
        new = [index for index in sorted(weights) if trained.names[index] not in run.names]
        if not new or not self._are_finite(site, weights):
            return None
        grown = replace(
            run,
            names=run.names + [trained.names[index] for index in new],
            layouts=run.layouts + [trained.layouts[index] for index in new],
            groups=max(run.groups, trained.groups),
            later_facts=[*run.later_facts, trained.facts],
        )
        places = dict(enumerate(new, len(run.names)))
        added = name_weights(LazyTensors.of(places, lambda place: weights[places[place]]))
        entry = m.Entry(
            ledger.number + 1, "growth", ledger.progress, [site.incarnation], [], run=grown
        )
        return Parcel(entry, pack(added))

    def end(self, answers: Mapping[int, tuple[Tensors, list[int]]]) -> Parcel | None:
        """None if no site has weights to give."""
        shared, sizes = self._ledger.shared.weights, {}
        for incarnation, (tensors, edited) in answers.items():
            weights = weights_in(tensors)
            # As numbers: small tensors that are kept would pin the large ones' freed memory.
            gaps = [float(distance(shared[i], w)) * (i not in edited) for i, w in weights.items()]
            sizes[incarnation] = math.hypot(*gaps) / math.sqrt(sum(map(len, shared)))
        unfit = self._refuse_unfit(sizes, max(self._ledger.progress.rates, default=0))
        sites = [
            self._sites.by_incarnation[incarnation]
            for incarnation in answers
            if incarnation not in unfit
        ]
        if not sites:
            return None
        sites.sort(key=lambda site: (-site.report.steps, site.incarnation))
        weighed = [
            FinalWeights(
                *answers[site.incarnation],
                site.report.weight * min(max(site.speed, _LEAST_SPEED), 1),
            )
            for site in sites
        ]
        earlier = self._ledger.progress
        progress = replace(earlier, step=max(earlier.step, sites[0].report.steps))
        entry = m.Entry(
            self._ledger.number + 1, "final", progress, [s.incarnation for s in sites], []
        )
        return Parcel(entry, pack(exact_mean(weighed)))

    def end_alone(self, steps: int) -> Parcel:
        """With the shared weights, once the sites have all left."""
        ledger = self._ledger
        progress = replace(ledger.progress, step=max(ledger.progress.step, steps))
        entry = m.Entry(ledger.number + 1, "final", progress, [], [])
        return Parcel(entry, pack(ledger.latest_weights()))

    def _are_finite(self, site: Site, weights: Mapping[int, Tensor]) -> bool:
        if not (are_finite := all(tensor.isfinite().all() for tensor in weights.values())):
            self._refuse(site, NON_FINITE)
        return are_finite

    def _shares(
        self, reports: Mapping[int, m.Report], parts: list[int], progress: m.Progress
    ) -> tuple[list[float], list[float]]:
        """Each part's in the mean; and where the data differ, that over its share of the samples.

        A residual grows with the steps behind it, so speeds count in the divisor. A slow site's
        gradients are several rounds old when they land, so they count for less. But where the
        data differ, they are all that is known of that site's data, and count for more.
        """
        data_differ, votes, total = Survey(*progress.survey).data_differ, {}, 0.0
        for incarnation, report in reports.items():
            site = self._sites.by_incarnation[incarnation]
            root = site.root_of_speed(progress.pace_s)
            votes[incarnation] = 1 / max(root, _LEAST_ROOT) if data_differ else root
            total += report.weight * (root if data_differ else min(site.speed, 1))
        samples = [reports[incarnation].weight for incarnation in parts]
        total = max([total, *samples])
        shares = [count * votes[each] / total for each, count in zip(parts, samples, strict=True)]
        weights = [sum(samples) * votes[each] / total for each in parts]
        return shares, weights if data_differ else []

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
        refusals = {
            incarnation: NON_FINITE
            for incarnation, size in sizes.items()
            if not math.isfinite(size)
        }
        finite = {
            incarnation: size for incarnation, size in sizes.items() if incarnation not in refusals
        }
        has_company = len(self._sites.members()) > 1
        for incarnation, factor in self._outliers.among(finite, rate, has_company).items():
            if finite[incarnation] <= self._harmless_size(rate):
                continue
            refusals[incarnation] = m.Refusal(
                "exchange",
                f"this site's update is {factor:,.0f} times as large as the other sites', so the "
                "run goes on without it. Check its data and loss, and start it again to rejoin.",
            )
        for incarnation, refusal in refusals.items():
            self._refuse(self._sites.by_incarnation[incarnation], refusal)
        return set(refusals)

    def _harmless_size(self, rate: float) -> float:
        ledger = self._ledger
        is_normalized = any(
            line.startswith("eps=") for line in ledger.run.facts.get("optimizers", [])
        )
        peak_rate = max(rate, ledger.progress.peak_rate)
        return harmless_size(ledger.shared.tensors.weights, peak_rate, is_normalized)

    def refuse_copies(self, site: Site, sketches: list[list[float]]) -> None:
        """Sites that start together take their first step from the same weights."""
        site.first_gradients = sketches
        for other in self._sites.connected():
            theirs = other.first_gradients
            if other is not site and theirs and are_copies(sketches, theirs):
                for one, twin in (site, other), (other, site):
                    reason = (
                        f"this site trains on the same batches as {twin}, which gains nothing. "
                        "Give each site another seed for its samples, such as optimizer.site, or "
                        "pass your DataLoader through gsbp_ray.site_loader(loader)."
                    )
                    self._refuse(one, m.Refusal("setup", reason))
                return


def read_weights(
    body: Content, run: m.RunDescription, whole: bool = False, known: Mapping[int, Tensor] = {}
) -> Tensors:
    """Raises `ValueError` unless they fit the run's model. The body may lack those `known`."""
    tensors, sizes = unpack(body), dict(enumerate(sizes_of(run)))
    for index, tensor in (weights := weights_in(tensors)).items():
        if tensor.shape != (sizes.get(index),) or tensor.dtype not in DTYPES:
            raise ValueError("its weights do not fit the run's model")
    if whole and {*weights, *known} != sizes.keys():
        raise ValueError("its weights do not fit the run's model")
    return joined(name_weights(known), tensors)
