"""Finds the tensors that the script has changed between two steps."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from itertools import compress, count
from typing import Any

import torch
from torch import Tensor

from gsbp_ray.compression.replica.checksums import LONGEST_SPAN, Spans, weight_checksums
from gsbp_ray.compression.replica.data_access import can_be_watched, watch_data
from gsbp_ray.compression.replica.parameters import Parameters

# An edit costs an exact exchange of its tensors. One that comes within so many steps of the last
# is the script's habit: from then on edits travel in the rounds, which give up their gain.
RARE_EDIT_STEPS = 500
# A habit shows in the first steps, which read every value, whatever the script writes through.
_STEPS_READ_WHOLE = 2


def is_habit(step: int, last_edit: int | None) -> bool:
    return last_edit is not None and step - last_edit < RARE_EDIT_STEPS


class Edits:
    """Which tensors are edited. The answers stay on the device, so a GPU's host need not wait.

    Hardly any script edits, so a step reads only a sample of each tensor, and torch's count of its
    writes. Once the script has written to a tensor or fetched its `.data`, that one is read whole.
    """

    def __init__(self, parameters: Parameters, lock: AbstractContextManager[Any]) -> None:
        self._parameters, self._lock, self._views = parameters, lock, parameters.views
        # For each tensor, and then for any: it was edited since the replicas last made it equal.
        self._flags = torch.zeros(len(self._views) + 1, dtype=torch.bool, device=parameters.device)
        self.noted, self.is_any_noted = self._flags[:-1], self._flags[-1:]
        self.is_paused = False  # while the optimizer steps, or the model shows other weights
        self._sample = Spans(self._views, is_sample=True)
        self._large = {i for i, view in enumerate(self._views) if len(view) > LONGEST_SPAN}
        self._large_tensors = {index: parameters.tensors[index] for index in self._large}
        self._touched = {i for i in self._large if not can_be_watched(parameters.tensors[i])}
        self._has_unwatched = not all(map(can_be_watched, parameters.tensors))
        self._written: set[int] = set()  # since `remember`, and not read whole then
        self._steps = 0
        self._whole_reader: tuple[list[int], Spans] | None = None
        self.remember()
        watch_data(parameters.tensors, self.expect_write)

    def remember(self) -> None:
        """The weights as they are now are our own doing."""
        self._follow_views()
        self._sample.remember()
        self._touched |= self._written & self._large
        self._written.clear()
        self._versions, self._may_have_moved = self._current_versions(), self._has_unwatched
        self._whole = sorted(self._touched if self._steps >= _STEPS_READ_WHOLE else self._large)
        self._whole_sums = self._read_whole() if self._whole else None

    def note(self) -> None:
        """Before a step: add what has changed since `remember` to `noted`."""
        self._flag_changes(self._flags)
        self._steps += 1

    def listed(self) -> list[bool]:
        """Which are edited, noted or not. A change that is undone before the step is no edit."""
        self._flag_changes(flags := self._flags.clone())
        return flags.tolist()[:-1]

    def load(self, edited: Sequence[bool]) -> None:
        self._flags.copy_(torch.tensor([*edited, any(edited)]))
        self.remember()

    def forget(self, indices: Sequence[int]) -> None:
        """These tensors are the same on all replicas again."""
        forgotten, noted = set(indices), self.noted.tolist()
        if self._steps:  # before that, it is the weights that the script has loaded
            self._touched.update(i for i in self._large & forgotten if noted[i])
        self.load([is_noted and i not in forgotten for i, is_noted in enumerate(noted)])

    def overlook_writes(self) -> None:
        """Those since the last look were our own, and have left every value as it was."""
        self._versions = self._current_versions()

    def overrule(self, edited: Sequence[bool]) -> None:
        """Just these differ from the known values, as a reading of them all has shown."""
        self.overlook_writes()
        self._written, self._may_have_moved = set(compress(count(), edited)), True

    def expect_write(self, index: int) -> None:
        """Take the whole tensor's checksum, while its values are still the known ones."""
        if self.is_paused:
            return
        self._may_have_moved = True
        if index not in self._large:
            return
        with self._lock:
            self._touched.add(index)
            is_written = self._large_tensors[index]._version != self._versions[index]
            if index not in self._whole and not is_written:
                self._read_from_now_on(index)

    def _flag_changes(self, flags: Tensor) -> None:
        versions = self._current_versions()
        if versions != self._versions or self._whole or self._may_have_moved:
            self._follow_moves()
            written = (i for i in self._large if versions[i] != self._versions[i])
            self._written.update(i for i in written if i not in self._whole)
        self._sample.flag_changes(flags)
        if self._whole or self._written:
            for index in self._written:
                flags[index].fill_(True)  # an assignment would make a GPU's host wait
            if self._whole:
                sums = self._read_whole()
                flags[self._whole_places] |= sums != self._whole_sums
            flags[-1:] |= flags.any()

    def _follow_moves(self) -> None:
        """A tensor's old storage, which the views keep alive, still has the known values."""
        self._parameters.refresh_views()
        if self._parameters.views is not self._views:
            for index in self._large.difference(self._whole):
                if self._parameters.views[index].data_ptr() != self._views[index].data_ptr():
                    self._read_from_now_on(index)
            self._follow_views()

    def _follow_views(self) -> None:
        if self._parameters.views is not self._views:
            self._views, known = self._parameters.views, self._sample.sums
            self._sample, self._whole_reader = Spans(self._views, is_sample=True), None
            self._sample.sums.copy_(known)

    def _read_from_now_on(self, index: int) -> None:
        known = [] if self._whole_sums is None else [self._whole_sums]
        self._whole_sums = torch.cat([*known, weight_checksums([self._views[index]])])
        self._whole = [*self._whole, index]

    def _read_whole(self) -> Tensor:
        if not self._whole_reader or self._whole_reader[0] != self._whole:
            self._whole_reader = self._whole, Spans([self._views[i] for i in self._whole])
            self._whole_places = torch.tensor(self._whole, device=self._flags.device)
        return self._whole_reader[1].totals()

    def _current_versions(self) -> dict[int, int]:
        return {index: tensor._version for index, tensor in self._large_tensors.items()}
