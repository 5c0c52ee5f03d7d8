"""Turns the steps since the last record into one `Metric`, over all workers."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from gsbp_ray.collective.channel import Channel
from gsbp_ray.compression.stats import Stats
from gsbp_ray.errors import NonFiniteError
from gsbp_ray.spec.records import Metric
from gsbp_ray.training.parallel import Parallel


class Meter:
    def __init__(self, parallel: Parallel, channel: Channel, earlier: Metric | None) -> None:
        """Totals go on from `earlier`, the last record before a checkpoint."""
        self._parallel, self._exchange, self._channel = parallel, parallel.exchange, channel
        self._sampling = parallel.watch_sampling() if channel.rank == 0 else None
        self.layers = self._sampling.layers if self._sampling else []
        self._began = time.perf_counter() - (earlier.elapsed_s if earlier else 0)
        self.restart()
        counted = _totals(self._before)
        self._offsets = {n: getattr(earlier, n) - counted[n] if earlier else 0 for n in counted}

    def restart(self) -> None:
        """Begin an interval. The time since `read`, such as an evaluation's, is in none."""
        self._before = self._exchange.stats()
        self._since = time.perf_counter()
        self._loss = torch.zeros((), device=self._channel.device)
        self._data_seconds = 0.0

    def elapsed_s(self) -> float:
        return time.perf_counter() - self._began

    @contextmanager
    def loading(self) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._data_seconds += time.perf_counter() - started

    def add(self, loss: Tensor) -> None:
        self._loss += loss.detach()

    def read(self, wishes: list[int], **known: Any) -> tuple[Metric, list[int]]:
        """All workers call it. Also tells them all the highest value of each of the `wishes`."""
        loss = float(self._loss)  # first, as it waits for a GPU to finish these steps
        seconds, stats = time.perf_counter() - self._since, self._exchange.stats()
        steps = stats.steps - self._before.steps
        times = [
            seconds,
            self._data_seconds,
            stats.codec_seconds - self._before.codec_seconds,
            stats.wait_seconds - self._before.wait_seconds,
        ]
        own = [loss / steps, self._exchange.residual_norm(), *(1000 * t / steps for t in times)]
        gathered = self._channel.all_gather(torch.tensor(own + wishes, device=self._channel.device))
        rows, all_wishes = gathered.cpu().split([len(own), len(wishes)], 1)
        totals = {name: count + self._offsets[name] for name, count in _totals(stats).items()}
        totals["other_bytes"] += self._channel.bytes_sent
        for rank, (worker_loss, residual_norm, *_) in enumerate(rows.tolist()):
            if not math.isfinite(worker_loss + residual_norm):
                what = "the residual" if math.isfinite(worker_loss) else "the loss"
                raise NonFiniteError(
                    f"{what} of rank {rank} is {worker_loss + residual_norm} by step "
                    f"{totals['step']}: training has diverged. A lower learning rate usually helps."
                )
        loss, residual_norm, step_ms, data_ms, codec_ms, wait_ms = rows.double().mean(0).tolist()
        sent = totals["bytes_sent"]
        in_force = [d for d in self._parallel.decisions() if d["step"] <= totals["step"]]
        if in_force:
            known |= {name: value for name, value in in_force[-1].items() if name != "step"}
        metric = Metric(
            elapsed_s=self.elapsed_s(),
            loss=loss,
            compression_ratio=totals["dense_bytes"] / sent if sent else None,
            step_ms=step_ms,
            data_ms=data_ms,
            compute_ms=max(step_ms - data_ms - codec_ms - wait_ms, 0),
            codec_ms=codec_ms,
            wait_ms=wait_ms,
            residual_norm=residual_norm,
            worker_ms=[round(step - wait, 2) for _, _, step, _, _, wait in rows.tolist()],
            workers=len(rows),
            replicas=stats.replicas,
            sampling=self._sampling.read(steps) if self._sampling else None,
            **totals,
            **known,
        )
        return metric, all_wishes.amax(0).int().tolist()


def _totals(stats: Stats) -> dict[str, int]:
    names = "bytes_sent", "dense_bytes", "other_bytes"
    return {"step": stats.steps} | {name: getattr(stats, name) for name in names}
