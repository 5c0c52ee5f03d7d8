"""Which ratio and delay each step has: as given, as replayed, or as `auto` decides."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor

from gsbp_ray.collective.channel import Channel
from gsbp_ray.compression.auto_ratio import Load, Measurement, Setting, choose
from gsbp_ray.compression.timing import Timings
from gsbp_ray.spec.decisions import Decision
from gsbp_ray.spec.methods import DEFAULT_RATIO

EARLY_REVIEWS, REVIEW_EVERY = (10, 25), 50
TIMED_STEPS = 8  # before each review
# Where a payload takes no longer than an empty call, it still says little about larger ones.
_LEAST_TRANSFER_SHARE = 0.1


class Schedule:
    """Decisions that are known beforehand."""

    def __init__(self, decisions: list[Decision]) -> None:
        self.decisions = decisions

    def setting_at(self, step: int) -> Setting:
        """`step` is counted from 1."""
        latest = next(entry for entry in reversed(self.decisions) if entry["step"] <= step)
        return Setting(latest["ratio"], latest["delay"])

    def settings(self) -> list[Setting]:
        """All that a step may have."""
        return [Setting(entry["ratio"], entry["delay"]) for entry in self.decisions]


class AutoSchedule(Schedule):
    """Reviews the setting now and then.

    At a review, each replica's timings travel with that step's exchange. All of them put the same
    numbers through the same function when it lands, so they change at the same step.
    """

    def __init__(self, loads: Mapping[Setting, Load], timings: Timings) -> None:
        """`loads` has the settings to choose from, the best quality first."""
        first = min(loads, key=lambda setting: (setting.delay, abs(setting.ratio - DEFAULT_RATIO)))
        reason = "The step and the link have not been measured yet."
        super().__init__([Decision(step=1, ratio=first.ratio, delay=first.delay, reason=reason)])
        self._loads, self._timings = loads, timings
        self._exchanged_at: float | None = None

    def continue_from(self, decisions: list[Decision], step: int) -> None:
        """Take over a saved run's decisions. Other replicas may not reach the same ratios."""
        first = self.decisions[0]
        self.decisions = [decision.copy() for decision in decisions] or [first]
        if super().settings()[-1] not in self._loads:
            earlier = [decision for decision in self.decisions if decision["step"] < step]
            self.decisions = [*earlier, first | {"step": step}]

    def settings(self) -> list[Setting]:
        return list(self._loads)

    def before_exchange(self, steps: int) -> None:
        """`steps` includes the one that has just been computed."""
        if self._exchanged_at is not None:
            self._timings.add("compute", self._timings.now() - self._exchanged_at)
        self._timings.active = _steps_to_review(steps) < TIMED_STEPS

    def after_exchange(self) -> None:
        self._exchanged_at = self._timings.now() if self._timings.active else None

    def take_report(self, steps: int) -> dict[str, float] | None:
        """This replica's timings, if this step's exchange is to carry a review."""
        return None if _steps_to_review(steps) else self._timings.take_medians()

    def gather_reports(self, own: dict[str, float], setting: Setting, channel: Channel) -> Tensor:
        """Every replica's `Measurement`. It follows an all-gather, so the ranks start together."""
        started = self._timings.now()
        channel.all_gather(torch.zeros(1, dtype=torch.float32, device=channel.device))
        ping, load = self._timings.now() - started, self._loads[setting]
        # Just after a load, a part may not have been timed yet.
        compute, gather, *codec = (
            own.get(part, math.nan) for part in ("compute", "gather", "encode", "reduce", "land")
        )
        transfer = max(gather - ping, _LEAST_TRANSFER_SHARE * gather)
        per_byte = transfer / (load.bytes / 2)
        measured = Measurement(compute, sum(codec) / load.blocks, gather - transfer, per_byte)
        values = torch.tensor(measured, dtype=torch.float32, device=channel.device)
        return channel.all_gather(values)

    @staticmethod
    def report_bytes(replicas: int) -> int:
        """What all replicas together send in `gather_reports`."""
        return replicas * (replicas - 1) * 4 * (1 + len(Measurement._fields))

    def review(self, reports: Tensor, step: int) -> None:
        """Decide the setting from `step` on."""
        if not reports.isfinite().all():
            return
        measured = Measurement.of_slowest([Measurement(*row) for row in reports.tolist()])
        in_use = self.setting_at(step)
        chosen, reason = choose(measured, self._loads, in_use)
        if chosen != in_use or len(self.decisions) == 1:
            ratio, delay = chosen
            self.decisions.append(Decision(step=step, ratio=ratio, delay=delay, reason=reason))


def _steps_to_review(steps: int) -> int:
    return min([-steps % REVIEW_EVERY, *(at - steps for at in EARLY_REVIEWS if at >= steps)])
