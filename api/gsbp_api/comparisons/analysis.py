"""From a comparison's jobs to its table."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean, stdev

from scipy.special import stdtrit

from gsbp_api.comparisons.projection import project_step_ms
from gsbp_api.comparisons.schemas import (
    BASELINE,
    ComparisonRequest,
    Entry,
    Estimate,
    label_of,
    variant_of,
)
from gsbp_api.schemas import Job
from gsbp_ray.spec.records import Metric, Summary
from gsbp_ray.spec.scores import ScoreKind


@dataclass(frozen=True)
class _Outcome:
    summary: Summary
    score: float
    step_ms: float
    # Each evaluation's score, and the seconds that it took to get there.
    curve: list[tuple[float, float]]


def tabulate(
    request: ComparisonRequest,
    jobs: Sequence[Job],
    read_evaluations: Callable[[Job], Sequence[Metric]],
    mbit: float | None,
) -> tuple[list[Entry], float | None]:
    """The entries, dense first, and the target score."""
    entries, target, dense = [], request.target, dict[int, _Outcome]()
    facts = request.spec.task_facts
    kind = facts.scores[0]
    done = (job for job in jobs if job.state == "succeeded")
    baseline = next((j.summary for j in done if j.spec.compression.method == BASELINE), None)
    for variant in request.variants():
        own = [
            job
            for job in jobs
            if variant_of(job.spec.compression.method, job.spec.compression.ratio) == variant
        ]
        outcomes = {
            job.spec.training.seed: _outcome(job, read_evaluations(job), baseline, mbit)
            for job in own
            if job.state == "succeeded"
        }
        entry = Entry(
            label=label_of(variant),
            method=variant[0],
            ratio=variant[1],
            job_ids=[job.id for job in own],
            succeeded=len(outcomes),
            problem=next((job.reason for job in own if job.state == "failed"), None),
        )
        entries.append(entry)
        if not outcomes:
            continue
        if entry.method == BASELINE:
            dense = outcomes
            worst = min((o.score for o in dense.values()), key=kind.gain)
            target = target or max(worst - kind.gain(facts.tolerance), 0)
        elif pairs := [(outcomes[seed], dense[seed]) for seed in outcomes if seed in dense]:
            entry.difference = estimate([ours.score - theirs.score for ours, theirs in pairs])
            entry.speedup = sum(t.step_ms for _, t in pairs) / sum(o.step_ms for o, _ in pairs)
        _fill_in(entry, list(outcomes.values()), target, kind)
    return entries, target


def estimate(values: Sequence[float]) -> Estimate:
    """The mean, with Student's 95% interval."""
    count = len(values)
    margin = stdtrit(count - 1, 0.975) * stdev(values) / math.sqrt(count) if count > 1 else None
    return Estimate(mean=fmean(values), margin=margin)


def _fill_in(
    entry: Entry, outcomes: Sequence[_Outcome], target: float | None, kind: ScoreKind
) -> None:
    entry.score = estimate([outcome.score for outcome in outcomes])
    entry.step_ms = fmean(outcome.step_ms for outcome in outcomes)
    entry.bytes_sent = fmean(outcome.summary.bytes_sent or 0 for outcome in outcomes)
    if entry.bytes_sent:
        dense_bytes = fmean(outcome.summary.dense_bytes or 0 for outcome in outcomes)
        entry.compression_ratio = dense_bytes / entry.bytes_sent
    if target is not None:
        times = [
            [s for score, s in outcome.curve if kind.gain(score - target) >= 0]
            for outcome in outcomes
        ]
        entry.time_to_target_s = fmean(reached[0] for reached in times) if all(times) else None


def _outcome(
    job: Job, evaluations: Sequence[Metric], baseline: Summary | None, mbit: float | None
) -> _Outcome:
    summary, method = job.summary, job.spec.compression.method
    step_ms = measured_ms = summary.step_ms or 0
    if mbit:
        step_ms = project_step_ms(method, summary, baseline or summary, job.progress.step, mbit)
    added_s = (step_ms - measured_ms) / 1000
    curve = [(m.score or 0, max(m.elapsed_s + m.step * added_s, 0)) for m in evaluations]
    return _Outcome(summary, summary.score or 0, step_ms, curve)
