"""What a site tells its hub beside the rounds, for the hub's checks, its status and its model."""

import time
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor, nn

from gsbp_ray.compression.replica.buffers import saved_buffers
from gsbp_ray.compression.replica.sharding import local_part
from gsbp_ray.exchange.hub.protocol import messages as m
from gsbp_ray.exchange.hub.protocol.messages import Parcel
from gsbp_ray.exchange.hub.state import Tensors, name_frozen, name_weights
from gsbp_ray.script import reporting
from gsbp_ray.transport.tensor_files import LazyTensors, pack

_LOSS_EVERY_S, _BUFFERS_EVERY_S = 2, 300
# A large base under LoRA would hold up the start, or else the end, for many minutes.
_MOST_FROZEN_BYTES_AT_START, _MOST_FROZEN_BYTES = 2**26, 2**31


class News:
    def __init__(self, model: nn.Module) -> None:
        self._model, self._sketches = model, list[list[float]]()
        self._loss_at, self._buffers_at = 0.0, time.monotonic()

    def after_step(self, trained: Sequence[Tensor], leads: bool) -> list[Parcel]:
        news, now = [], time.monotonic()
        if len(self._sketches) < m.SKETCHED_STEPS:
            self._sketches.append(
                _sketch([local_part(p.grad) for p in trained if p.grad is not None])
            )
            if len(self._sketches) == m.SKETCHED_STEPS:
                news.append(Parcel(m.FirstGradients(self._sketches)))
        # The first loss may be of the weights that the site had before it joined.
        is_due = now - self._loss_at > _LOSS_EVERY_S and len(self._sketches) == m.SKETCHED_STEPS
        if is_due and (loss := reporting.take_loss()) is not None:
            news.append(Parcel(m.Loss(loss)))
            self._loss_at = now
        if leads and now - self._buffers_at > _BUFFERS_EVERY_S:
            news += self.buffers()
        return news

    def buffers(self) -> list[Parcel]:
        self._buffers_at, buffers = time.monotonic(), saved_buffers(self._model)
        return [Parcel(m.Buffers(), pack(name_weights({}, buffers)))] if buffers else []

    def frozen(
        self, trained: Collection[Tensor], is_final: bool, read: Callable[[int], Tensor]
    ) -> Tensors:
        """`read` takes a place among the model's parameters."""
        frozen = {
            name: (place, p.numel() * p.itemsize)
            for place, (name, p) in enumerate(self._model.named_parameters())
            if p not in trained and type(local_part(p).detach()) is Tensor
        }
        most = _MOST_FROZEN_BYTES if is_final else _MOST_FROZEN_BYTES_AT_START
        if sum(size for _, size in frozen.values()) > most:
            return {}
        return name_frozen(LazyTensors.of(frozen, lambda name: read(frozen[name][0])))


def _sketch(gradients: Sequence[Tensor]) -> list[float]:
    """Every value is added to one of a few sums, so even a sparse gradient shows."""
    sums = torch.zeros(m.SKETCH, device=gradients[0].device if gradients else "cpu")
    for gradient in gradients:
        values = gradient._values().flatten() if gradient.is_sparse else gradient.flatten()
        whole = len(values) // m.SKETCH * m.SKETCH
        sums += values[:whole].view(-1, m.SKETCH).sum(0, dtype=sums.dtype)
        sums[: len(values) - whole] += values[whole:]
    return sums.tolist()
