"""Whom a hub waits for, and for how long. There is no clock and no socket in here."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

Answer = TypeVar("Answer")

# A site counts as caught up if the last entry that it has is no older than this and its ping.
CAUGHT_UP_S = 0.25
# The first step may have to open its data, and it and the first landing may have to compile.
FIRST_ROUNDS, FIRST_ROUND_S = 2, 60


@dataclass
class Poll(Generic[Answer]):
    """A round, or the call for the final weights. Sites are known by their incarnations."""

    answers: dict[int, Answer] = field(default_factory=dict)
    due_at: float | None = None  # when the first site needed it

    def fall_due(self, now: float) -> None:
        self.due_at = now if self.due_at is None else self.due_at


def missing(poll: Poll[Answer], members: Collection[int]) -> list[int]:
    return [incarnation for incarnation in members if incarnation not in poll.answers]


def overdue(
    poll: Poll[Answer], heard_at: Mapping[int, float], patience_s: float, now: float
) -> list[int]:
    """The members to go on without. `heard_at` has each one's last sign of progress."""
    if (due_at := poll.due_at) is None:
        return []
    return [
        incarnation
        for incarnation in missing(poll, heard_at)
        if now >= max(due_at, heard_at[incarnation]) + patience_s
    ]


def may_close(poll: Poll[Answer], members: Collection[int]) -> bool:
    return poll.due_at is not None and not missing(poll, members)


def has_caught_up(entries_behind: int, age_s: float, ping_s: float) -> bool:
    """Only then is a site waited for, so that one that joins or returns stalls nobody."""
    return entries_behind <= 1 or age_s <= CAUGHT_UP_S + ping_s
