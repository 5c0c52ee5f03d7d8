"""What a script that was taken over says: what is compressed, and at its end what that saved."""

import os
import sys
import weakref
from typing import Any

from gsbp_ray.records.ratios import overall_ratio
from gsbp_ray.script.job import Notes, ScriptJob

_living: dict[int, weakref.ref[Any]] = {}  # by id, since a reference is dead when its owner drops
_dropped: list[Any] = []
_speaker: int | None = None  # the id of rank 0's process


def add(owner: Any, what: str, is_rank_0: bool) -> None:
    global _speaker
    if not (job := ScriptJob.current()).takes_over:
        return
    if job.notes_folder:
        Notes(job.notes_folder).note_exchange()
    if is_rank_0:
        _speaker, _living[id(owner)] = os.getpid(), weakref.ref(owner)
        _say(what)


def drop(owner: Any) -> None:
    if _living.pop(id(owner), None):
        _dropped.append(owner.stats())


def conclude() -> None:
    if _speaker != os.getpid():
        return
    each = [*_dropped, *(owner.stats() for alive in [*_living.values()] if (owner := alive()))]
    sent, dense, other = (
        sum(getattr(stats, name) for stats in each)
        for name in ("bytes_sent", "dense_bytes", "other_bytes")
    )
    if sent:
        _say(
            f"each replica sent {_spell(sent + other)} in place of {_spell(dense)}, which is "
            f"{overall_ratio(dense, sent, other):.1f}x less in all, and {dense / sent:.1f}x in the "
            "steps alone"
        )


def _spell(count: float) -> str:
    unit = min((len(str(int(count))) - 1) // 3, 4)
    return f"{count / 1000**unit:.3g} {('bytes', 'kB', 'MB', 'GB', 'TB')[unit]}"


def _say(text: str) -> None:
    sys.stderr.write(f"gsbp: {text}.\n")  # scripts replace `print`
