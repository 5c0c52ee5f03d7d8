"""A hub's part in the correction for different data: its sites' samples, and their drifts' sum."""

from collections.abc import Collection

import torch
from msgspec.structs import replace
from torch import Tensor

from gsbp_ray.compression.gsbp.data_check import SAMPLE_SHAPE, WINDOW, Survey
from gsbp_ray.compression.gsbp.drift import scales_from
from gsbp_ray.exchange.hub.protocol import messages as m
from gsbp_ray.exchange.hub.protocol.messages import Parcel
from gsbp_ray.exchange.hub.server.ledger import Ledger
from gsbp_ray.exchange.hub.state import SCALES
from gsbp_ray.records.file_bytes import Content
from gsbp_ray.transport.tensor_files import pack, unpack

# From the first sample on, a slow site is waited for during so many of the run's steps.
_PATIENCE_STEPS = 2 * WINDOW


class Surveys:
    """Sites are known by their incarnations."""

    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._samples: dict[int, Tensor] = {}
        self._due = self._first_at = 0  # of the survey that those are for; when the first came
        # The sites whose drifts sum to zero. A hub that has started again does not know them.
        self._members: set[int] | None = None

    def note_sample(self, incarnation: int, due: int, body: Content) -> None:
        progress = self._ledger.progress
        survey, sample = Survey(*progress.survey), unpack(body)["sample"]
        shape = (self._ledger.shared.blocks.count,) if survey.data_differ else SAMPLE_SHAPE
        if due != survey.due or sample.dim() != len(shape):
            return
        if due != self._due or not self._samples:
            self._samples, self._due, self._first_at = {}, due, progress.step
        # One from before the run gained tensors says nothing of those.
        self._samples[incarnation] = whole = torch.full(shape, torch.nan, dtype=sample.dtype)
        whole[: len(sample)] = sample[: len(whole)]

    def with_members(self, progress: m.Progress, members: Collection[int]) -> m.Progress:
        """A new site's data are checked at once. When one is gone, all drifts are forgotten."""
        survey, earlier, self._members = Survey(*progress.survey), self._members, set(members)
        if survey.data_differ and (earlier is None or not earlier <= self._members):
            return replace(progress, drift_resets=progress.drift_resets + 1)
        if not survey.data_differ and earlier is not None and not self._members <= earlier:
            return replace(progress, survey=Survey(progress.step + WINDOW))
        return progress

    def conclude(self, members: Collection[int]) -> Parcel | None:
        """An entry with what the samples show, once there are enough."""
        ledger = self._ledger
        progress, survey = ledger.progress, Survey(*ledger.progress.survey)
        samples = [self._samples[each] for each in members if each in self._samples]
        is_late = progress.step > self._first_at + _PATIENCE_STEPS
        if self._due != survey.due or len(samples) < (2 if is_late else max(len(members), 2)):
            return None
        step, tensors, self._samples = max(progress.step, survey.due), {}, {}
        if survey.data_differ:
            survey = survey.after_measuring(step, ledger.rounds.oldest.plan.ratio)
            total = torch.zeros(blocks := min(map(len, samples)))
            for sample in samples:
                total += sample[:blocks]
            tensors[SCALES] = scales_from(total.div_(len(samples)))
        else:
            survey = survey.after_check(step, torch.stack(samples))
        entry = m.Entry(ledger.number + 1, "survey", replace(progress, survey=survey), [], [])
        return Parcel(entry, pack(tensors))
