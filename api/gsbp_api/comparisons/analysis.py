"""From a comparison's jobs to its table."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from gsbp_api.comparisons import intervals
from gsbp_api.comparisons.missing import mistake_in, why_missing
from gsbp_api.comparisons.projection import EVERY_STEP, Link, added_s_per_byte, project_step_ms
from gsbp_api.comparisons.request import ComparisonRequest, Variant
from gsbp_api.comparisons.schemas import Entry, PlannedRun
from gsbp_api.schemas import Job
from gsbp_ray.records.ratios import overall_ratio
from gsbp_ray.records.run import Metric, Summary
from gsbp_ray.spec.decisions import AUTO, RoundPlan
from gsbp_ray.spec.tasks import TaskFacts

# So many tolerances behind dense is much worse, even on one seed: 10 points of accuracy.
MUCH_WORSE = 20


class Table(NamedTuple):
    entries: list[Entry]  # dense first
    seeds: list[int]
    target: float | None
    mistake: str | None = None


@dataclass(frozen=True)
class _Outcome:
    summary: Summary
    score: float
    last: Metric | None
    step_ms: float
    byte_s: float  # that a projection adds for each byte outside the steps
    # Each evaluation's score, and the seconds that it took to get there.
    curve: list[tuple[float, float]]


_BySeed = dict[int, _Outcome]


def jobs_by_place(jobs: Sequence[Job]) -> dict[tuple[str, int], Job]:
    """By their entry's label, and their seed."""
    return {(Variant.of(job.spec.compression).label, job.spec.training.seed): job for job in jobs}


def tabulate(
    request: ComparisonRequest,
    jobs: Sequence[Job],
    read_evaluations: Callable[[Job], Sequence[Metric]],
    link: Link,
    added_seeds: Sequence[int] = (),
) -> Table:
    found, task, variants = jobs_by_place(jobs), request.spec.task_facts, request.variants()
    records = {at: read_evaluations(job) for at, job in found.items() if job.state == "succeeded"}

    def missing(place: tuple[str, int]) -> str | None:
        return why_missing(found.get(place), request.spec.cluster, records.get(place, ()))

    done = {place: found[place] for place in records if not missing(place)}
    baseline = next(
        (j.summary for (label, _), j in done.items() if label == variants[0].label), None
    )
    entries, outcomes = [], []
    for variant in variants:
        places = {seed: (variant.label, seed) for seed in request.all_seeds()}
        own = {
            seed: _outcome(done[place], records[place], baseline, link)
            for seed, place in places.items()
            if place in done
        }
        runs = [_run(seed, found.get(place), own.get(seed), link) for seed, place in places.items()]
        for run in runs:
            run.missing, run.is_added = missing(places[run.seed]), run.seed in added_seeds
        entries.append(_entry(variant, runs))
        outcomes.append(own)

    dense, seeds, target = outcomes[0], _common_seeds(entries, outcomes), request.target
    task = task.beside([outcome.score for outcome in dense.values()])
    if seeds and target is None:
        worst = min((dense[seed].score for seed in seeds), key=task.scores[0].gain)
        target = worst - task.scores[0].gain(task.tolerance)
        target = target if task.scores[0].has_any_scale else max(target, 0)
    for entry, own in zip(entries, outcomes, strict=True):
        if own is not dense:
            paired = (seed for seed in own if seed in dense)
            entry.much_worse_seeds = [s for s in paired if _is_much_worse(own[s], dense[s], task)]
        if seeds and own.keys() >= set(seeds):
            _fill_in(entry, [own[seed] for seed in seeds], target, task)
            if own is not dense:
                _set_against(entry, [(own[seed], dense[seed]) for seed in seeds], task)
    return Table(entries, seeds, target, mistake_in(jobs))


def _common_seeds(entries: Sequence[Entry], outcomes: Sequence[_BySeed]) -> list[int]:
    """All rows use the same, so that they agree. A method that fails takes none from the rest."""
    dense, *others = outcomes
    paired = [
        (entry.problem is not None, seeds)
        for entry, own in zip(entries[1:], others, strict=True)
        if (seeds := own.keys() & dense.keys())
    ]
    usable = [seeds for has_failed, seeds in paired if not has_failed] or [s for _, s in paired]
    common = set(dense).intersection(*usable) or max(usable, key=len, default=set())
    return [seed for seed in dense if seed in common]


def _run(seed: int, job: Job | None, outcome: _Outcome | None, link: Link) -> PlannedRun:
    if job is None:
        return PlannedRun(seed=seed, state="deleted")
    run = PlannedRun(seed=seed, state=job.state, job_id=job.id, reason=job.reason)
    if outcome:
        run.score = outcome.score
        if not link.is_measured:
            run.added_ms = outcome.step_ms - job.summary.pace.step_ms
            run.added_s_per_other_byte = outcome.byte_s
    return run


def _entry(variant: Variant, runs: list[PlannedRun]) -> Entry:
    failed = (run for run in runs if run.state == "failed" and not run.missing)
    return Entry(
        label=variant.label,
        **dict(variant) | {"ratio": variant.shown_ratio},
        runs=runs,
        job_ids=[run.job_id for run in runs if run.job_id],
        succeeded=sum(run.score is not None for run in runs),
        problem=next((run.reason or "no cause" for run in failed), None),
    )


def _samples(outcome: _Outcome, task: TaskFacts) -> int | None:
    """Of which its score is a share."""
    return outcome.last.eval_samples if outcome.last and task.scores[0].is_share else None


def _is_much_worse(ours: _Outcome, dense: _Outcome, task: TaskFacts) -> bool:
    noise = sum(intervals.score_margin(o.score, _samples(o, task)) for o in (ours, dense))
    return -task.scores[0].gain(ours.score - dense.score) >= max(MUCH_WORSE * task.tolerance, noise)


def _fill_in(entry: Entry, outcomes: list[_Outcome], target: float | None, task: TaskFacts) -> None:
    first, gain = outcomes[0], task.scores[0].gain
    entry.score = intervals.estimate_score([o.score for o in outcomes], _samples(first, task))
    entry.step_ms = fmean(outcome.step_ms for outcome in outcomes)
    entry.bytes_sent = fmean(outcome.summary.bytes_sent or 0 for outcome in outcomes)
    others = [outcome.summary.other_bytes for outcome in outcomes]
    entry.other_bytes = None if None in others else fmean(count or 0 for count in others)
    if entry.bytes_sent:
        dense_bytes = fmean(outcome.summary.dense_bytes or 0 for outcome in outcomes)
        entry.overall_ratio = overall_ratio(dense_bytes, entry.bytes_sent, entry.other_bytes)
        entry.compression_ratio = dense_bytes / entry.bytes_sent
    if entry.ratio == AUTO and first.last and first.last.ratio:
        entry.chosen_ratio, entry.chosen_every, entry.chosen_delay = _plan(first.last)
    if target is not None:
        times = [[s for score, s in o.curve if gain(score - target) >= 0] for o in outcomes]
        entry.time_to_target_s = fmean(reached[0] for reached in times) if all(times) else None


def _set_against(entry: Entry, pairs: list[tuple[_Outcome, _Outcome]], task: TaskFacts) -> None:
    changes, samples = (
        [ours.score - dense.score for ours, dense in pairs],
        _samples(pairs[0][0], task),
    )
    entry.difference = intervals.estimate_difference(changes, samples)
    limit = task.scores[0].gain(-task.tolerance)
    entry.seeds_to_settle = intervals.seeds_to_settle(changes, samples, limit)
    entry.speedup = sum(dense.step_ms for _, dense in pairs) / sum(o.step_ms for o, _ in pairs)
    each = [dense.step_ms / ours.step_ms for ours, dense in pairs]
    entry.speedup_interval = intervals.speedup_interval(entry.speedup, each)
    entry.seeds_to_settle_speed = intervals.seeds_to_settle_speed(entry.speedup, each)


def _plan(metric: Metric | None) -> RoundPlan:
    """A record without one is of a method that exchanges in every step, and waits for that."""
    if metric is None or metric.ratio is None:
        return EVERY_STEP
    return RoundPlan(metric.ratio, metric.every or 1, metric.delay or 0)


def _outcome(
    job: Job, evaluations: Sequence[Metric], baseline: Summary | None, link: Link
) -> _Outcome:
    summary, steps, last = job.summary, job.progress.step, next(reversed(evaluations), None)
    step_ms = steady_ms = summary.pace.step_ms
    if not link.is_measured:
        compression, plan = job.spec.compression, _plan(last)
        if compression.ratio == AUTO and compression.delay is None:
            plan = plan._replace(delay=max(plan.delay, 1))  # as it does wherever the link matters
        replicas = summary.replicas or job.spec.cluster.workers
        runs = summary, baseline or summary
        step_ms = project_step_ms(compression.method, *runs, steps, link, plan, replicas)
    warm_up_s = max((summary.step_ms or 0) - steady_ms, 0) * steps / 1000
    byte_s = added_s_per_byte(baseline or summary, steps, link)

    def seconds_to(metric: Metric) -> float:
        added_s = metric.step * (step_ms - steady_ms) / 1000 + metric.other_bytes * byte_s
        return max(metric.elapsed_s - warm_up_s + added_s, 0)

    curve = [(metric.score or 0, seconds_to(metric)) for metric in evaluations]
    return _Outcome(summary, summary.score or 0, last, step_ms, byte_s, curve)
