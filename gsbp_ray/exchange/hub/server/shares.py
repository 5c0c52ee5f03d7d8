"""Finds out which sites hold the same data, and deals those data out among them."""

from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from gsbp_ray.exchange.hub.protocol import messages as m
from gsbp_ray.runs.store.hub_folder import DataShares, HubFolder

# A site may take this long to read its first samples, or to come from them to its first step.
PATIENCE_S = 120


class _Question(NamedTuple):
    holds: m.Holds
    asked_at: float


class Shares:
    """Sites are known by their tokens, since a trainer asks before its site has joined."""

    def __init__(self, folder: HubFolder, least_sites: int) -> None:
        self._folder, self._least_sites = folder, least_sites
        self._by_data = folder.read_shares()
        self._open: dict[bytes, _Question] = {}  # by connection
        self._answered_at: dict[str, float] = {}  # of those that have yet to join

    @property
    def askers(self) -> list[bytes]:
        return list(self._open)

    def ask(self, peer: bytes, holds: m.Holds, now: float) -> None:
        self._open = {p: q for p, q in self._open.items() if q.holds.token != holds.token}
        self._open[peer] = _Question(holds, now)

    def forget(self, peer: bytes) -> None:
        del self._open[peer]

    def note_join(self, token: str) -> None:
        self._answered_at.pop(token, None)

    def answer(
        self, connected: Collection[str], has_trained: bool, now: float
    ) -> list[tuple[bytes, m.Share]]:
        """None until the first sites have all asked, or have shown that they will not."""
        asking = {question.holds.token for question in self._open.values()}
        if not asking:
            return []
        if not (has_trained or self._by_data or len(asking) >= self._least_sites):
            waited_s = now - max(question.asked_at for question in self._open.values())
            if waited_s < PATIENCE_S or len({*asking, *connected}) < self._least_sites:
                return []
        holders = Counter(question.holds.data for question in self._open.values())
        answers = []
        for peer, (holds, _) in self._open.items():
            shares = self._by_data.setdefault(holds.data, DataShares(parts=holders[holds.data]))
            if holds.token not in shares.places:
                starting = (t for t, at in self._answered_at.items() if now - at < PATIENCE_S)
                present = {*connected, *starting}
                shares.places = {t: at for t, at in shares.places.items() if t in present}
                free = set(range(len(shares.places) + 1)) - set(shares.places.values())
                shares.places[holds.token] = min(free)
            if holds.token not in connected:
                self._answered_at[holds.token] = now
            answers.append((peer, m.Share(shares.places[holds.token], shares.parts)))
        self._open = {}
        self._folder.write_shares(self._by_data)
        return answers
