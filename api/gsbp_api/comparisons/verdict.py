"""One sentence that answers: should I compress, and how much?"""

from collections.abc import Sequence

from gsbp_api.comparisons.schemas import ComparisonHead, Entry, Estimate
from gsbp_ray.spec.scores import ScoreKind
from gsbp_ray.spec.tasks import TaskFacts

# Step times of separate runs differ by several percent for no reason.
WORTHWHILE_SPEEDUP = 1.1


def verdict(
    head: ComparisonHead, entries: Sequence[Entry], task: TaskFacts, mbit: float | None
) -> str:
    if head.state == "running":
        return f"Too early to tell: {head.runs_ended} of {head.runs} runs have ended."
    judged = sorted(
        ((e.speedup, e.difference, e.label) for e in entries if e.speedup and e.difference),
        key=lambda found: -found[0],
    )
    if not judged:
        return "No verdict: no method has a finished run on a seed where dense has one."
    sentence = _judge(judged, task)
    return f"{sentence[:-1]}; projected for {mbit:,g} Mbit/s." if mbit else sentence


def _judge(fastest_first: Sequence[tuple[float, Estimate, str]], task: TaskFacts) -> str:
    faster = [found for found in fastest_first if found[0] >= WORTHWHILE_SPEEDUP]
    if not faster:
        speedup, _, label = fastest_first[0]
        return (
            f"Compression does not pay here: the fastest method, {label}, "
            f"runs at {speedup:.2f} times the speed of dense."
        )
    kind = task.scores[0]
    for speedup, change, label in faster:
        if change.margin is not None and kind.gain(change.mean) - change.margin >= -task.tolerance:
            return (
                f"Use {label}: it is {speedup:.1f} times as fast as dense, and loses at most "
                f"{kind.spell_amount(task.tolerance)} {kind.unit} of {kind.title} "
                f"({_spell(change, kind)})."
            )
    speedup, change, label = max(faster, key=lambda found: kind.gain(found[1].mean))
    gain = f"{label} is {speedup:.1f} times as fast as dense"
    loses = f"loses {kind.title}" if kind.higher_is_better else f"has a higher {kind.title}"
    if change.margin is not None and kind.gain(change.mean) + change.margin < 0:
        return f"A trade: {gain}, but it {loses} ({_spell(change, kind)})."
    return (
        f"Too close to tell: {gain}, but it takes more seeds to know "
        f"whether it {loses} ({_spell(change, kind)})."
    )


def _spell(change: Estimate, kind: ScoreKind) -> str:
    mean = kind.spell_amount(change.mean, "+")
    if change.margin is None:
        return f"{mean} {kind.unit} on one seed"
    return f"{mean} ± {kind.spell_amount(change.margin)} {kind.unit}"
