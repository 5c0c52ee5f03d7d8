"""Answers in a few sentences: should I compress, and how much?"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gsbp_api.comparisons.analysis import Table
from gsbp_api.comparisons.projection import Link
from gsbp_api.comparisons.request import MAX_RUNS, ComparisonRequest
from gsbp_api.comparisons.schemas import ComparisonHead, Entry, Estimate, Recommendation
from gsbp_ray.spec.decisions import RoundPlan
from gsbp_ray.spec.scores import ScoreKind
from gsbp_ray.spec.stored import refusal
from gsbp_ray.spec.tasks import TaskFacts

# Step times of separate runs differ by several percent for no reason.
WORTHWHILE_SPEEDUP = 1.1
_LONGEST_CAUSE = 200


class Verdict(NamedTuple):
    text: str
    recommendation: Recommendation | None = None


class _Judgement(NamedTuple):
    text: str
    choice: Entry | None = None  # or else dense
    is_open: bool = False


class _Contender(NamedTuple):
    entry: Entry
    speedup: float
    change: Estimate


def verdict(head: ComparisonHead, request: ComparisonRequest, table: Table, link: Link) -> Verdict:
    task, entries = request.spec.task_facts, table.entries
    troubles = [*_failures(entries), *_collapses(entries, task.scores[0])]
    if head.state == "running":
        early = f"Too early to tell: {head.runs_ended} of {head.runs} runs have ended"
        return Verdict(_sentences(early, *troubles))
    if head.runs_stopped or head.runs_deleted:
        return Verdict(_sentences(*_what_is_missing(head, entries), *troubles))
    if not any(entry.succeeded for entry in entries[1:]) or not table.seeds:
        nothing = "No verdict: no method has a finished run on a seed where dense has one"
        return Verdict(_sentences(nothing, *troubles))
    judged = _judge(entries[1:], task)
    projected = [] if link.is_measured else [f"Speeds and times are projected for {link}"]
    if why := refusal(request):
        return Verdict(_sentences(judged.text, *projected, *troubles, f"No recommendation: {why}"))
    recommendation = _recommend(judged, request, table, link)
    return Verdict(
        _sentences(judged.text, *projected, *troubles, recommendation.text), recommendation
    )


def _what_is_missing(head: ComparisonHead, entries: Sequence[Entry]) -> list[str]:
    finished, lacking = sum(entry.succeeded for entry in entries), []
    for entry in entries:
        for state in ("stopped", "deleted"):
            if seeds := [run.seed for run in entry.runs if run.state == state]:
                lacking.append(f"{entry.label} on {_seeds(seeds)} ({state})")
    stopped = ["the comparison was stopped"] * bool(head.runs_stopped)
    were = "was" if head.runs_deleted == 1 else "were"
    deleted = [f"{head.runs_deleted} of its runs {were} deleted"] * bool(head.runs_deleted)
    return [
        f"No verdict: {' and '.join(stopped + deleted)}",
        f"{finished} of {head.runs} runs are finished",
        f"Missing: {'; '.join(lacking)}",
        "Resume it to run them",
    ]


def _failures(entries: Sequence[Entry]) -> Iterable[str]:
    for entry in entries:
        causes = defaultdict(list)
        for run in entry.runs:
            if run.state == "failed":
                causes[_first_sentence(run.reason or "no cause was given")].append(run.seed)
        if causes:
            seeds = sorted(seed for own in causes.values() for seed in own)
            yield f"{entry.label} failed on {_seeds(seeds)}: {'; and '.join(list(causes)[:2])}"


def _collapses(entries: Sequence[Entry], kind: ScoreKind) -> Iterable[str]:
    dense = {run.seed: run.score or 0 for run in entries[0].runs}
    for entry in entries:
        if seeds := entry.much_worse_seeds:
            gaps = [abs((r.score or 0) - dense[r.seed]) for r in entry.runs if r.seed in seeds]
            gap = f"{kind.spell_amount(sum(gaps) / len(gaps))} {kind.unit} of {kind.title}"
            yield f"{entry.label} is much worse than dense, by {gap} on {_seeds(seeds)}"


def _judge(entries: Sequence[Entry], task: TaskFacts) -> _Judgement:
    kind = task.scores[0]
    sound = [
        _Contender(entry, entry.speedup, entry.difference)
        for entry in entries
        if entry.speedup and entry.difference and not (entry.problem or entry.much_worse_seeds)
    ]
    if not sound:
        return _Judgement(
            "Do not compress this way: every method failed, or was much worse than dense"
        )
    sound.sort(key=lambda contender: -contender.speedup)
    if not (faster := [each for each in sound if each.speedup >= WORTHWHILE_SPEEDUP]):
        of_those = " that trained well" * (len(sound) < len(entries))
        best = sound[0].entry
        return _Judgement(
            f"Compression does not pay here: the fastest method{of_those}, {best.label}, "
            f"steps at {_speed(best, 2)} the speed of dense"
        )

    def keeps_quality(change: Estimate) -> bool:
        return (
            change.margin is not None and kind.gain(change.mean) - change.margin >= -task.tolerance
        )

    def loses_quality(change: Estimate) -> bool:
        return (
            change.margin is not None and kind.gain(change.mean) + change.margin < -task.tolerance
        )

    allowed = f"{kind.spell_amount(task.tolerance)} {kind.unit}"
    for entry, _, change in faster:
        if keeps_quality(change) and _is_surely_faster(entry):
            return _Judgement(
                f"Use {entry.label}: it is {_speed(entry)} as fast as dense, and its {kind.title} "
                f"is at most {allowed} worse ({_spell(change, kind)})",
                entry,
            )
    undecided = [each for each in faster if not loses_quality(each.change)]
    entry, _, change = max(undecided or faster, key=lambda each: kind.gain(each.change.mean))
    gain = f"{entry.label} is {_speed(entry)} as fast as dense"
    if not undecided:
        return _Judgement(
            f"A trade: {gain}, but its {kind.title} is worse ({_spell(change, kind)})"
        )
    question = f"its {kind.title} is within {allowed} of dense's ({_spell(change, kind)})"
    question = "it is faster at all" if keeps_quality(change) else question
    return _Judgement(f"Too close to tell: {gain}, but it is open whether {question}", entry, True)


def _recommend(
    judged: _Judgement, request: ComparisonRequest, table: Table, link: Link
) -> Recommendation:
    dense, kind = table.entries[0], request.spec.task_facts.scores[0]
    entry, more = judged.choice or dense, None
    sentences = [
        f"{'For now, run' if judged.is_open else 'Run'} {entry.label}{_setting(entry, link)}"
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
    if judged.is_open:
        room = MAX_RUNS // len(table.entries) - len(request.all_seeds())
        # Where the quality is settled, it is the speed that needs them.
        needed = 2 if entry.seeds_to_settle == 0 else entry.seeds_to_settle
        more = needed if needed and needed <= room else None
        sentences.append(_on_more_seeds(more, len(table.seeds)))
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


def _on_more_seeds(more: int | None, so_far: int) -> str:
    if not more:
        return (
            "More seeds would hardly settle it: the difference is too near the tolerance for a "
            "validation set of this size"
        )
    effect = "show how the runs vary" if so_far == 1 else "settle it"
    return f"About {more} more seed{'s' * (more > 1)} would {effect}"


def _setting(entry: Entry, link: Link) -> str:
    if entry.chosen_ratio and link.is_measured:
        chosen = RoundPlan(entry.chosen_ratio, entry.chosen_every or 1, entry.chosen_delay or 0)
        return f", which chose {chosen} on this link"
    has_none = entry.method == "gsbp" and entry.delay is None and entry.ratio != "auto"
    return " with no delay" * has_none


def _is_surely_faster(entry: Entry) -> bool:
    return entry.speedup_interval is not None and entry.speedup_interval[0] > 1


def _speed(entry: Entry, digits: int = 1) -> str:
    low, high = entry.speedup_interval or (None, None)
    reach = f" ({low:.{digits}f} to {high:.{digits}f})" if low else ""
    return f"{entry.speedup:.{digits}f} times{reach}"


def _spell(change: Estimate, kind: ScoreKind) -> str:
    mean = kind.spell_amount(change.mean, "+")
    if change.margin is None:
        return f"{mean} {kind.unit} on one seed"
    return f"{mean} ± {kind.spell_amount(change.margin)} {kind.unit}"


def _seeds(seeds: Sequence[int]) -> str:
    return f"seed{'s' * (len(seeds) > 1)} {', '.join(map(str, seeds))}"


def _first_sentence(text: str) -> str:
    return " ".join(text.split()).partition(". ")[0][:_LONGEST_CAUSE]


def _sentences(*parts: str) -> str:
    return " ".join(f"{part.rstrip('.')}." for part in parts)
