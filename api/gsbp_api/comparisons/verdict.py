"""Answers in a few sentences: should I compress, and how much?"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gsbp_api.comparisons.analysis import Table
from gsbp_api.comparisons.intervals import WORTHWHILE_SPEEDUP
from gsbp_api.comparisons.judgement import Judgement, judge
from gsbp_api.comparisons.missing import first_sentence
from gsbp_api.comparisons.projection import Link
from gsbp_api.comparisons.request import MAX_RUNS, ComparisonRequest
from gsbp_api.comparisons.schemas import ComparisonHead, Entry, Recommendation
from gsbp_api.schemas import ACTIVE_STATES
from gsbp_api.units import ratio, spell_seeds
from gsbp_ray.spec.decisions import RoundPlan
from gsbp_ray.spec.scores import ScoreKind
from gsbp_ray.spec.stored import refusal


class Verdict(NamedTuple):
    text: str
    recommendation: Recommendation | None = None


def verdict(head: ComparisonHead, request: ComparisonRequest, table: Table, link: Link) -> Verdict:
    task, entries = request.spec.task_facts, table.entries
    troubles = [*_failures(entries), *_collapses(entries, task.scores[0])]
    if table.mistake:
        advice = "Correct the spec and post it again, or press Clone on the comparison's page"
        return Verdict(_sentences(f"No verdict: {table.mistake}", advice))
    active = [run for entry in entries for run in entry.runs if run.state in ACTIVE_STATES]
    if head.state == "running" and not (active and all(run.is_added for run in active)):
        early = f"Too early to tell: {head.runs_ended} of {head.runs} runs have ended"
        return Verdict(_sentences(early, *troubles))
    missing = [run for entry in entries for run in entry.runs if run.missing]
    if not all(run.is_added for run in missing):
        return Verdict(_sentences(*_why_no_verdict(head, entries), *troubles))
    if active:
        troubles.append(f"Added runs that have yet to end, and may change this: {len(active)}")
    if missing:
        troubles.append(f"Added runs are missing: {_missing(entries)}. Resume it to run them")
    if not any(entry.succeeded for entry in entries[1:]) or not table.seeds:
        nothing = "No verdict: no method has a finished run on a seed where dense has one"
        return Verdict(_sentences(nothing, *troubles))
    dense_scores = [run.score for run in entries[0].runs if run.score is not None]
    judged = judge(entries[1:], task.beside(dense_scores))
    projected = [] if link.is_measured else [f"Speeds and times are projected for {link}"]
    findings = judged.text, *_ratios(judged.subject), *projected, *troubles
    if why := refusal(request):
        return Verdict(_sentences(*findings, f"No recommendation: {why}"))
    recommendation = _recommend(judged, request, table, link)
    return Verdict(_sentences(*findings, recommendation.text), recommendation)


def _ratios(entry: Entry | None) -> Iterable[str]:
    """A label has only the ratio that was asked of the steps."""
    if entry and entry.overall_ratio and entry.compression_ratio:
        yield (
            f"The ratio of {entry.label} is {ratio(entry.overall_ratio)} for all bytes, and "
            f"{ratio(entry.compression_ratio)} for the steps alone"
        )


def _why_no_verdict(head: ComparisonHead, entries: Sequence[Entry]) -> list[str]:
    stopped = ["the comparison was stopped"] * bool(head.runs_stopped)
    were = "was" if head.runs_deleted == 1 else "were"
    deleted = [f"{head.runs_deleted} of its runs {were} deleted"] * bool(head.runs_deleted)
    why = " and ".join(stopped + deleted) or "some runs say nothing about their method"
    return [
        f"No verdict: {why}",
        f"{sum(entry.succeeded for entry in entries)} of {head.runs} runs are finished",
        f"Missing: {_missing(entries)}",
        "Resume it to run them",
    ]


def _missing(entries: Sequence[Entry]) -> str:
    seeds = defaultdict(list)
    for entry in entries:
        for run in entry.runs:
            if run.missing:
                seeds[entry.label, run.missing].append(run.seed)
    return "; ".join(
        f"{label} on {spell_seeds(own)} ({why})" for (label, why), own in seeds.items()
    )


def _failures(entries: Sequence[Entry]) -> Iterable[str]:
    for entry in entries:
        causes = defaultdict(list)
        for run in entry.runs:
            if run.state == "failed" and not run.missing:
                causes[first_sentence(run.reason or "no cause was given")].append(run.seed)
        if causes:
            seeds = sorted(seed for own in causes.values() for seed in own)
            yield f"{entry.label} failed on {spell_seeds(seeds)}: {'; and '.join(list(causes)[:2])}"


def _collapses(entries: Sequence[Entry], kind: ScoreKind) -> Iterable[str]:
    dense = {run.seed: run.score or 0 for run in entries[0].runs}
    for entry in entries:
        if seeds := entry.much_worse_seeds:
            gaps = [abs((r.score or 0) - dense[r.seed]) for r in entry.runs if r.seed in seeds]
            gap = f"{kind.with_unit(kind.spell_amount(sum(gaps) / len(gaps)))} of {kind.title}"
            yield f"{entry.label} is much worse than dense, by {gap} on {spell_seeds(seeds)}"


def _recommend(
    judged: Judgement, request: ComparisonRequest, table: Table, link: Link
) -> Recommendation:
    dense, kind = table.entries[0], request.spec.task_facts.scores[0]
    entry, more = judged.choice or dense, None
    sentences = [
        f"{'For now, run' if judged.open_questions else 'Run'} {entry.label}{_setting(entry, link)}"
    ]
    if table.target is not None and (seconds := entry.time_to_target_s) is not None:
        reached = "reached" if link.is_measured else "would reach"
        against = entry is not dense and dense.time_to_target_s
        sentences.append(
            f"It {reached} {kind.spell(table.target)} in {seconds:,.1f} s"
            + (f", and dense in {against:,.1f} s" if against else "")
        )
    elif table.target is not None:
        sentences.append(f"Not all of its runs reached {kind.spell(table.target)}")
    if questions := judged.open_questions:
        room = MAX_RUNS // len(table.entries) - len(request.all_seeds())
        within = {what: count for what, count in questions.items() if count and count <= room}
        more = max(within.values(), default=None)
        # So few seeds hardly show the spread, on which the number that is needed rests.
        gives_up = not more or "speed" in questions.keys() - within.keys()
        if room >= 2 and (len(table.seeds) == 1 or (len(table.seeds) == 2 and gives_up)):
            more = 2
            sentences.append("About 2 more seeds would show how the runs vary")
        else:
            sentences += [_what_would_settle(what, within.get(what)) for what in questions]
    elif entry is dense and any(
        other.speedup and other.speedup >= WORTHWHILE_SPEEDUP for other in table.entries
    ):
        sentences.append("A lower ratio, or auto, may keep the quality and some of the speed")
    variant = request.variants()[table.entries.index(entry)]
    spec = request.spec_of(variant, request.spec.training.seed)
    return Recommendation(
        text=_sentences(*sentences),
        label=entry.label,
        spec=spec.model_copy(update={"name": request.spec.name}),
        time_to_target_s=entry.time_to_target_s,
        more_seeds=more,
    )


def _what_would_settle(question: str, more: int | None) -> str:
    if more:
        return f"About {more} more seed{'s' * (more > 1)} would settle the {question}"
    remedy = {
        "speed": "longer runs, or machines that do nothing else",
        "quality": "a larger validation set, or runs that vary less",
    }[question]
    return f"As for the {question}, more seeds would hardly settle it: that takes {remedy}"


def _setting(entry: Entry, link: Link) -> str:
    if entry.chosen_ratio and link.is_measured:
        chosen = RoundPlan(entry.chosen_ratio, entry.chosen_every or 1, entry.chosen_delay or 0)
        return f", which chose {chosen} on this link"
    has_none = entry.method == "gsbp" and entry.delay is None and entry.ratio != "auto"
    return " with no delay" * has_none


def _sentences(*parts: str) -> str:
    return " ".join(f"{part.rstrip('.')}." for part in parts)
