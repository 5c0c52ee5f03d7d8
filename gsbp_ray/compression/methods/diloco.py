"""DiLoCo (Douillard et al., 2023), and its streaming form (Douillard et al., 2025).

Replicas train alone for H steps. Their mean change is then the gradient of an outer step of SGD
with Nesterov momentum. In the streaming form, fragments of the model take turns at this, and an
exchange may land some steps after it began.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from gsbp_ray.collective.channel import Channel
from gsbp_ray.collective.links import Links
from gsbp_ray.compression.background import BackgroundThread
from gsbp_ray.compression.method import HasProgress, Setup
from gsbp_ray.compression.methods.periodic import PeriodicMethod, call_roll
from gsbp_ray.compression.parameters import to_host
from gsbp_ray.compression.roll_call import HEADER_BYTES
from gsbp_ray.compression.rounded_mean import group_bytes, rounded_mean
from gsbp_ray.errors import SetupError
from gsbp_ray.spec.methods import DilocoOptions


class Diloco(PeriodicMethod, HasProgress):
    def __init__(self, setup: Setup, options: DilocoOptions, links: Links) -> None:
        super().__init__(setup)
        self.options, replicas = options, self.channel.world_size
        if options.fragments > setup.size:
            raise SetupError(f"diloco cannot cut {setup.size} values into more fragments than that")
        longest = -(-setup.size // options.fragments)
        # One fragment is sent every so many steps: H is `fragments` times this.
        self.turn = self.steps_to_afford(
            group_bytes(longest, options.precision, replicas) / replicas
        )
        if options.overlap >= self.turn:
            raise SetupError(
                f"diloco sends a fragment every {self.turn} steps at this ratio, so overlap must "
                f"be at most {self.turn - 1}. Fewer fragments or a higher ratio allow more."
            )
        self.state["velocity"] = setup.zeros()
        self._thread = BackgroundThread(links.open_channel()) if options.overlap else None
        self._in_flight: Callable[[], Tensor] | None = None  # waits for the mean change

    @property
    def residual_gain(self) -> float:
        return self.options.outer_lr / (1 - self.options.outer_momentum)

    def synchronize(self, weights: Sequence[Tensor], learning_rate: float) -> None:
        turns, since = divmod(self.steps + 1, self.turn)
        if since == 0:
            place, own = self._fragment(turns, weights)
            self._launch(self.state["global_weights"][place] - torch.cat(own))
        if since == self.options.overlap:
            self._land(turns, weights)

    def drain(self, weights: Sequence[Tensor]) -> None:
        self._land(self.steps // self.turn, weights)

    def decline(self, channel: Channel) -> None:
        if self._in_flight:
            self._in_flight()
        if self._thread:
            channel.group_bytes += self._thread.decline(0, self.steps)
        else:
            super().decline(channel)

    def progress(self) -> dict[str, Any]:
        return {"mean_change": to_host(self._in_flight()) if self._in_flight else None}

    def load_progress(self, progress: dict[str, Any]) -> None:
        arrived = progress["mean_change"]
        self._in_flight = None if arrived is None else arrived.to(self.setup.device).clone

    def _fragment(self, turns: int, weights: Sequence[Tensor]) -> tuple[slice, list[Tensor]]:
        """The place in the flat model of the fragment that was sent last, and views of it."""
        count, size = self.options.fragments, self.setup.size
        index = (turns - 1) % count
        start, stop = index * size // count, (index + 1) * size // count
        offsets = accumulate(self.setup.sizes, initial=0)
        views = zip(weights, offsets, strict=False)
        return slice(start, stop), [w[max(start - at, 0) : max(stop - at, 0)] for w, at in views]

    def _launch(self, change: Tensor) -> None:
        precision, steps, replicas = self.options.precision, self.steps, self.channel.world_size

        def average(channel: Channel) -> None:
            call_roll(channel, steps)
            change.copy_(rounded_mean(channel, change, precision))

        def arrived() -> Tensor:
            with self.channel.waiting.running():
                wait()
            return change

        if self._thread:
            wait = self._thread.start(lambda roll_call: average(roll_call.channel))
            # Counted here, so that the totals do not depend on how far the thread has come.
            roll_call_bytes = replicas * (replicas - 1) * HEADER_BYTES
            self.channel.group_bytes += roll_call_bytes
            self.channel.group_bytes += group_bytes(len(change), precision, replicas)
            self._in_flight = arrived
        else:
            average(self.channel)
            self._in_flight = lambda: change

    def _land(self, turns: int, weights: Sequence[Tensor]) -> None:
        if not self._in_flight:
            return
        change, self._in_flight = self.checked(self._in_flight()), None
        options, (place, own) = self.options, self._fragment(turns, weights)
        velocity = self.state["velocity"][place].mul_(options.outer_momentum).add_(change)
        shared = self.state["global_weights"][place]
        shared.sub_(change.add_(velocity, alpha=options.outer_momentum), alpha=options.outer_lr)
        for local, target in zip(own, shared.split([len(view) for view in own]), strict=True):
            local.copy_(target.lerp(local, options.keep_local))
