"""Turns a script's steps and figures into records. `records/reports.py` says what those hold."""

import time
import weakref
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

from gsbp_ray.script.report_pipe import warn_once

MOST_FIGURES, LONGEST_NAME = 64, 100
_MOST_VALUES = 1000  # of a figure in one record
_TOTALS = "bytes_sent", "dense_bytes", "other_bytes", "codec_seconds", "wait_seconds"


@dataclass
class _Exchange:
    """An optimizer or a hook. Its totals count on once the script has dropped it."""

    owner: weakref.ref[Any]
    owner_id: int  # the reference is dead by the time that its owner is finalized
    first_step: int  # of the run, when it was made
    stats: Any


class StepLog:
    """A record stays open until the next step, since scripts log after a step."""

    def __init__(
        self, send: Callable[[dict[str, Any]], None], every: int, score: str | None
    ) -> None:
        self._send, self._every, self._score = send, every, score
        self._exchanges: list[_Exchange] = []
        self.step = 0
        self.total_steps: int | None = None
        self._recorded_step: int | None = None
        self._decisions_sent = 0
        self._began = self._stepped_at = time.perf_counter()
        self._step_seconds, self._earlier = 0.0, dict.fromkeys(_TOTALS, 0.0)
        self._open: dict[str, Any] | None = None
        self._figures: dict[str, list[Any]] = {}
        self._logged_at: dict[str, int] = {}
        self._given_steps: dict[str, int] = {}
        self._steps_before = 0  # the script last began to count anew

    @property
    def has_exchange(self) -> bool:
        return bool(self._exchanges)

    def add_exchange(self, owner: Any) -> None:
        self._exchanges.append(_Exchange(weakref.ref(owner), id(owner), self.step, owner.stats()))
        self._stepped_at = time.perf_counter()

    def note_step(self, owner: Any, steps: int) -> None:
        first_step = next(each.first_step for each in self._exchanges if each.owner() is owner)
        if first_step + steps > self.step:
            self._advance(first_step + steps, is_known_to_be_one=True)

    def drop_exchange(self, owner: Any) -> None:
        for exchange in self._exchanges:
            if exchange.owner_id == id(owner):
                exchange.owner_id, exchange.stats = 0, owner.stats()

    def leave_out(self, seconds: float) -> None:
        """From the step that is under way, as an evaluation's."""
        self._stepped_at += seconds

    def log(self, figures: Mapping[str, Any], step: int | None) -> None:
        if not self._exchanges:
            is_repeat = any(self._logged_at.get(name) == self.step for name in figures)
            step = self.step + is_repeat if step is None else self._counted_on(step, figures)
            if step > self.step:
                self._advance(step, is_known_to_be_one=False)
        for name, value in figures.items():
            is_new = name not in self._logged_at and name != self._score
            if is_new and len(self._logged_at.keys() | {self._score} - {None}) >= MOST_FIGURES:
                warn_once(f"a run has at most {MOST_FIGURES} figures, and the others are left out")
                continue
            # One that comes in every step is averaged. Another keeps its own step.
            if self._logged_at.get(name, -2) < self.step - 1:
                self.open_record()
            self._logged_at[name] = self.step
            values = self._figures.setdefault(name, [])
            if name == self._score:
                values.clear()
            if len(values) < _MOST_VALUES:
                values.append(value)

    def open_record(self) -> None:
        """Of this step, with the totals as they are now."""
        owners = []
        for exchange in self._exchanges:
            if (owner := exchange.owner()) is not None:
                exchange.stats = owner.stats()
                owners.append(owner)
        stats = [exchange.stats for exchange in self._exchanges]
        self._open = {name: sum(getattr(each, name) for each in stats) for name in _TOTALS} | {
            "elapsed_s": time.perf_counter() - self._began,
            "replicas": stats[-1].replicas if stats else None,
            # A hook has none.
            **({"decisions": getattr(owners[0], "decisions", list)()} if owners else {}),
        }

    def close(self) -> None:
        if self.step or self._figures:
            self.open_record()
            self._send_record()

    def _counted_on(self, step: int, names: Collection[str]) -> int:
        """A script may count from the start in each epoch, and count epochs for another figure."""
        if any(step < self._given_steps.get(name, step) for name in names):
            self._steps_before, self._given_steps = self.step + (step == 0), {}
        self._given_steps |= dict.fromkeys(names, step)
        return self._steps_before + step

    def _advance(self, step: int, is_known_to_be_one: bool) -> None:
        self._send_record()
        if is_first := self._recorded_step is None:
            self._recorded_step = step - 1 if is_known_to_be_one else 0
        self._step_seconds += (now := time.perf_counter()) - self._stepped_at
        self.step, self._stepped_at = step, now
        if is_first or step % self._every == 0:
            self.open_record()
        if is_first and step > 1 and self._open:  # its times came with a checkpoint
            self._earlier = {name: self._open[name] for name in _TOTALS}

    def _send_record(self) -> None:
        if (record := self._open) is None:
            return
        totals, decisions = {name: record[name] for name in _TOTALS}, record.get("decisions", [])
        for name in "codec_seconds", "wait_seconds":
            record[name] = max(totals[name] - self._earlier[name], 0)
        new = decisions[self._decisions_sent :]
        self._send(
            record
            | {
                "step": self.step,
                "steps": self.step - (self._recorded_step or 0),
                "total_steps": self.total_steps,
                "step_seconds": max(self._step_seconds, 0),
                "decisions": new,
                "figures": self._figures,
            }
        )
        self._decisions_sent += len(new)
        self._open, self._figures, self._earlier, self._step_seconds = None, {}, totals, 0.0
        if self.step:
            self._recorded_step = self.step
