"""Turns the steps since the last record into one `Metric`, over all workers."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gsbp_ray.compression.stats import Stats
from gsbp_ray.errors import NonFiniteError
from gsbp_ray.records.run import Metric
from gsbp_ray.training.parallel import Parallel
from gsbp_ray.transport.channel import Channel


class Reading(NamedTuple):
    """One worker's part of a record."""

    figures: list[float]
    combine: Callable[[Tensor], Metric]  # takes a row of figures from each worker


class Meter:
    def __init__(
        self, parallel: Parallel, channel: Channel, earlier: Metric | None, tokens_per_step: int
    ) -> None:
        """Totals go on from `earlier`, the last record before a checkpoint."""
        self._parallel, self._exchange, self._channel = parallel, parallel.exchange, channel
        self.tokens_per_step = tokens_per_step
        self._sampling = parallel.watch_sampling() if channel.rank == 0 else None
        self.layers = self._sampling.layers if self._sampling else []
        self._began = time.perf_counter() - (earlier.elapsed_s if earlier else 0)
        self.restart()
        counted = _totals(self._before)
        self._offsets = {n: getattr(earlier, n) - counted[n] if earlier else 0 for n in counted}

    def restart(self) -> None:
        """Begin an interval. The time since `read`, such as an evaluation's, is in none."""
        self._before = self._parallel.stats()
        self._since = time.perf_counter()
        self._loss = torch.zeros((), device=self._channel.device)
        self._steps, self._data_seconds = 0, 0.0
        self._waited_for_polls = self._channel.waiting.seconds()

    def elapsed_s(self) -> float:
        return time.perf_counter() - self._began

    def other_bytes(self) -> int:
        sent = self._parallel.stats().other_bytes + self._channel.bytes_sent
        return sent + self._offsets["other_bytes"]

    def step_ms(self) -> float:
        """This worker's mean in the interval so far."""
        return 1000 * (time.perf_counter() - self._since) / self._steps

    @contextmanager
    def loading(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._data_seconds += time.perf_counter() - started

    def add(self, loss: Tensor) -> None:
        self._loss += loss.detach()
        self._steps += 1

    def read(self, **known: Any) -> Reading:
        """Ends the interval. It waits for no other worker."""
        loss = float(self._loss)  # first, as it waits for a GPU to finish these steps
        step_ms, stats, steps = self.step_ms(), self._parallel.stats(), self._steps
        for_polls = self._channel.waiting.seconds() - self._waited_for_polls
        parts = [
            self._data_seconds,
            stats.codec_seconds - self._before.codec_seconds,
            stats.wait_seconds - self._before.wait_seconds + for_polls,
        ]
        parts_ms = [1000 * seconds / steps for seconds in parts]
        figures = [loss / steps, self._exchange.residual_norm(), step_ms, *parts_ms]
        known |= {name: count + self._offsets[name] for name, count in _totals(stats).items()}
        known["other_bytes"] = self.other_bytes()
        if in_force := [d for d in self._parallel.decisions() if d["step"] <= known["step"]]:
            known |= {name: value for name, value in in_force[-1].items() if name != "step"}
        elif plan := self._parallel.own_plan():
            known |= plan._asdict()
        sent = known["bytes_sent"]
        known |= {
            "elapsed_s": self.elapsed_s(),
            "compression_ratio": known["dense_bytes"] / sent if sent else None,
            "replicas": stats.replicas,
            "sampling": self._sampling.read(steps) if self._sampling else None,
        }
        return Reading(figures, partial(self._combine, known))

    def _combine(self, known: dict[str, Any], rows: Tensor) -> Metric:
        for rank, (worker_loss, residual_norm, *_) in enumerate(rows.tolist()):
            if not math.isfinite(worker_loss + residual_norm):
                what = "the residual" if math.isfinite(worker_loss) else "the loss"
                raise NonFiniteError(
                    f"{what} of rank {rank} is {worker_loss + residual_norm} by step "
                    f"{known['step']}: training has diverged. A lower learning rate usually helps."
                )
        loss, residual_norm, step_ms, data_ms, codec_ms, wait_ms = rows.double().mean(0).tolist()
        return Metric(
            loss=loss,
            step_ms=step_ms,
            data_ms=data_ms,
            compute_ms=max(step_ms - data_ms - codec_ms - wait_ms, 0),
            codec_ms=codec_ms,
            wait_ms=wait_ms,
            residual_norm=residual_norm,
            worker_ms=[round(step - wait, 2) for _, _, step, _, _, wait in rows.tolist()],
            workers=len(rows),
            tokens_per_s=1000 * self.tokens_per_step / step_ms or None,
            **known,
        )


def _totals(stats: Stats) -> dict[str, int]:
    names = "bytes_sent", "dense_bytes", "other_bytes"
    return {"step": stats.steps} | {name: getattr(stats, name) for name in names}
