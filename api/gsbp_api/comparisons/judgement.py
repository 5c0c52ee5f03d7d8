"""Which method a comparison's figures speak for, and what they leave open."""

from collections.abc import Sequence
from typing import NamedTuple

from gsbp_api.comparisons.intervals import WORTHWHILE_SPEEDUP
from gsbp_api.comparisons.schemas import Entry, Estimate
from gsbp_ray.spec.scores import ScoreKind
from gsbp_ray.spec.tasks import TaskFacts


class Judgement(NamedTuple):
    text: str
    subject: Entry | None = None  # the method that the text is about
    choice: Entry | None = None  # or else dense
    # For "speed" and "quality", if open: the further seeds that would settle it, if any would.
    open_questions: dict[str, int | None] | None = None


class _Contender(NamedTuple):
    entry: Entry
    speedup: float
    change: Estimate
    slack: float  # by which its mean score is within the tolerance

    @property
    def keeps_quality(self) -> bool:
        return self.change.margin is not None and self.slack >= self.change.margin

    @property
    def loses_quality(self) -> bool:
        return self.change.margin is not None and -self.slack > self.change.margin

    @property
    def pays(self) -> bool:
        interval = self.entry.speedup_interval
        return interval is not None and interval[0] > 1 and self.speedup >= WORTHWHILE_SPEEDUP

    @property
    def is_clearly_faster(self) -> bool:
        """One seed gives no interval, and then only a gain beyond any usual noise counts."""
        interval = self.entry.speedup_interval
        return interval[0] > 1 if interval else self.speedup >= 2

    @property
    def cannot_pay(self) -> bool:
        interval = self.entry.speedup_interval
        return interval is not None and interval[1] < WORTHWHILE_SPEEDUP

    @property
    def looks_good(self) -> bool:
        return self.speedup >= WORTHWHILE_SPEEDUP and self.slack >= 0


def judge(entries: Sequence[Entry], task: TaskFacts) -> Judgement:
    """`entries` are all but dense."""
    kind = task.scores[0]
    sound = [
        _Contender(e, e.speedup, e.difference, kind.gain(e.difference.mean) + task.tolerance)
        for e in entries
        if e.speedup and e.difference and not (e.problem or e.much_worse_seeds)
    ]
    if not sound:
        return Judgement(
            "Do not compress this way: every method failed, or was much worse than dense"
        )
    sound.sort(key=lambda each: -each.speedup)
    if not (hopeful := [each for each in sound if not each.cannot_pay]):
        of_those, best = " that trained well" * (len(sound) < len(entries)), sound[0].entry
        return Judgement(
            f"Compression does not pay here: the fastest method{of_those}, {best.label}, "
            f"steps at {_speed(best, 2)} the speed of dense",
            best,
        )

    allowed = kind.with_unit(kind.spell_amount(task.tolerance))
    good = next((each for each in hopeful if each.looks_good), None)
    if sure := next((each for each in hopeful if each.pays and each.keeps_quality), None):
        text = (
            f"Use {sure.entry.label}: it is {_speed(sure.entry)} as fast as dense, and its "
            f"{kind.title} is at most {allowed} worse ({_spell(sure.change, kind)})"
        )
        if good and good is not sure:
            text += f". It may be beaten: {_what_is_open(good, kind, allowed)[0]}"
        return Judgement(text, sure.entry, choice=sure.entry)
    if not (undecided := [each for each in hopeful if not each.loses_quality]):
        if not (faster := [each for each in hopeful if each.speedup >= WORTHWHILE_SPEEDUP]):
            entry, _, change, _ = hopeful[0]
            return Judgement(
                f"Do not compress this way: {entry.label} steps at {_speed(entry, 2)} the speed of "
                f"dense, and its {kind.title} is worse ({_spell(change, kind)})",
                entry,
            )
        entry, _, change, _ = max(faster, key=lambda each: each.slack)
        return Judgement(
            f"A trade: {entry.label} is {_speed(entry)} as fast as dense, but its {kind.title} "
            f"is worse ({_spell(change, kind)})",
            entry,
        )
    nearest = good or max(undecided, key=lambda each: (min(each.slack, 0), each.speedup))
    text, questions = _what_is_open(nearest, kind, allowed)
    choice = good.entry if good and good.is_clearly_faster else None
    return Judgement(f"Too close to tell: {text}", nearest.entry, choice, questions)


def _what_is_open(
    contender: _Contender, kind: ScoreKind, allowed: str
) -> tuple[str, dict[str, int | None]]:
    entry, clauses, questions = contender.entry, [], {}
    if not contender.pays:
        questions["speed"] = entry.seeds_to_settle_speed
        low = entry.speedup_interval[0] if entry.speedup_interval else 0
        clauses.append("it is faster at all" if low <= 1 else "it is faster by enough")
    if not contender.keeps_quality:
        questions["quality"] = entry.seeds_to_settle
        change = _spell(contender.change, kind)
        clauses.append(f"its {kind.title} is within {allowed} of dense's ({change})")
    speed = _speed(entry, 2 if "speed" in questions else 1)
    whether = ", and whether ".join(clauses)
    return f"{entry.label} is {speed} as fast as dense, but it is open whether {whether}", questions


def _speed(entry: Entry, digits: int = 1) -> str:
    low, high = entry.speedup_interval or (None, None)
    reach = f" ({low:.{digits}f} to {high:.{digits}f})" if low else ""
    return f"{entry.speedup:.{digits}f} times{reach}"


def _spell(change: Estimate, kind: ScoreKind) -> str:
    mean = kind.spell_amount(change.mean, "+")
    if change.margin is None:
        return f"{kind.with_unit(mean)} on one seed"
    return kind.with_unit(f"{mean} ± {kind.spell_amount(change.margin)}")
