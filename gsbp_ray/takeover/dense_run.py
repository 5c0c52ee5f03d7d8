"""Reports a script's steps under its own DDP, for a comparison's dense side."""

from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor
from torch.nn.parallel import DistributedDataParallel

from gsbp_ray.compression.settings import ExchangeSettings
from gsbp_ray.compression.stats import Stats
from gsbp_ray.script import reporting
from gsbp_ray.transport.channel import ring_bytes


class DenseRun:
    """DDP does not count its bytes, so these are those of one ring all-reduce in each step."""

    def __init__(self, wrapper: DistributedDataParallel, tensors: Collection[Tensor]) -> None:
        trained = [tensor for tensor in tensors if tensor.requires_grad]
        self._ranks, self._steps = wrapper.process_group.size(), 0
        self._bytes = ring_bytes(sum(tensor.nbytes for tensor in trained), self._ranks)
        self._fp32_bytes = ring_bytes(4 * sum(map(Tensor.numel, trained)), self._ranks)
        settings = ExchangeSettings("dense", 1, seed=0, workers_per_replica=None, options={})
        reporting.add_exchange(self, settings, "DDP is left as it is")

    def __del__(self, drop: Callable[[Any], None] = reporting.drop_exchange) -> None:
        drop(self)  # as an argument, since Python may have cleared this module already

    def note_step(self) -> None:
        self._steps += 1
        reporting.note_step(self, self._steps)

    def stats(self) -> Stats:
        sent, dense = (round(self._steps * each) for each in (self._bytes, self._fp32_bytes))
        return Stats(self._steps, sent, dense, 0, 0.0, 0.0, self._ranks)
